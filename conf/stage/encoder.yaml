# Full fine-tuning. A new backbone lists this file in its defaults, and gives a name and a model.
name: ???
model: ???  # A hub id or a folder.
layers: null  # Keep only the first so many layers.
max_length: 128  # Tokens in a pair.
lora: null
gradient_checkpointing: false
precision: auto  # Of training: bf16 where the hardware has it, else float32.
serve: auto  # int8 on a CPU and bf16 on a GPU, if they agree with float32; or float32.
epochs: null  # null scales them to the data.
batch_size: 32  # Over all devices and accumulated batches.
lr: 5e-5
weight_decay: 0.01
warmup: 0.1
dropout: null  # null keeps the model's own.
attention_dropout: 0.0
freeze_embeddings: true
keep_head: true  # Start from a reranker's own score, if the model is one.
head_lr_factor: 20
