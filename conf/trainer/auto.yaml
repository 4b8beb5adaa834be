# One GPU if there is one, else the CPU.
accelerator: auto
strategy: auto
devices: 1
num_nodes: 1
accumulate_grad_batches: 1  # Parts in which each device takes its share of stage.batch_size.
max_epochs: null  # Caps on stage.epochs.
max_steps: null
checkpoint_seconds: 60
