"""Fine-tuning one stage."""
