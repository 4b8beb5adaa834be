# One GPU if there is one, else the CPU.
accelerator: auto  # Where to train: cpu, gpu, or auto for a GPU if there is one.
strategy: auto  # How devices share the work: ddp copies the model to each, fsdp shards it, and auto is ddp if there are several.
devices: 1  # The GPUs or CPU processes to use on each node; auto is every GPU, or two processes on a CPU.
num_nodes: 1  # The number of machines that train together.
accumulate_grad_batches: 1  # The micro-batches into which each device splits its share of stage.batch_size, to save memory.
max_epochs: null  # An upper limit on the number of epochs, whatever stage.epochs says.
max_steps: null  # An upper limit on the number of optimiser steps.
checkpoint_seconds: 60  # The seconds between the checkpoints from which a stopped run resumes; 0 saves at every step.
