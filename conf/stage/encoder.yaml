# Full fine-tuning. A new backbone lists this file in its defaults, and gives a name and a model.
_target_: autorel.stages.finetuned.FineTunedStage
name: ???  # The stage's name in the work directory.
model: ???  # The model to start from, as a hub id or a folder.
layers: null  # Keep only this many of the model's first layers.
max_length: 128  # The most tokens of a pair that the model reads.
lora: null  # LoRA's settings; null trains the weights themselves.
gradient_checkpointing: false  # Save memory in training by computing activations twice.
precision: auto  # The precision of training: bf16, float32, or auto for bf16 where the hardware has it.
serve: auto  # The precision of labelling: float32, or auto for int8 on a CPU and bf16 on a GPU if they agree with it.
epochs: null  # Passes over the training rows; null chooses by their number.
batch_size: 32  # Pairs in one step, over all devices and accumulated batches.
lr: 5e-5  # The peak learning rate.
weight_decay: 0.01  # The optimiser's weight decay.
warmup: 0.1  # The share of steps over which the learning rate rises.
dropout: null  # The dropout rate; null keeps the model's own.
attention_dropout: 0.0  # The dropout rate in attention; null keeps the model's own.
freeze_embeddings: true  # Leave the token embeddings untrained.
keep_head: true  # Start from a reranker's own score, if the model is one.
head_lr_factor: 20  # How many times higher the classification head's learning rate is.
