"""The inference API over HTTP, as both a receiver's front and the gateway serve and relay it."""
