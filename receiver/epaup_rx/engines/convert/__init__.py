"""An adapter's update, written anew in the form that an engine reads correctly."""
