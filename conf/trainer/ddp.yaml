defaults:
  - auto
  - _self_

strategy: ddp
devices: auto  # Every GPU, or two processes on a CPU.
