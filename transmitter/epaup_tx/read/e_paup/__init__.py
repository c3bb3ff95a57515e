"""E-PAUP adapters as they are saved, and as stock LoRAs."""
