"""What other trainers save, turned exactly into what PEFT loads."""
