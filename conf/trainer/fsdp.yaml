defaults:
  - auto
  - _self_

strategy: fsdp
devices: auto
