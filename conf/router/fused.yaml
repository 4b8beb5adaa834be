name: fused
