# Sixteen spot chips, from whichever of four queues grants them first. `tpus plan -s race` shows each one's price.
config:
  # tpu-stacks:maxHours: 12
  tpu-stacks:accelerator: [v6e-16, v5e-16] # in order of preference
  tpu-stacks:base: base-us-central1 # the bucket has to be in the machines' region
  tpu-stacks:queued: true
  tpu-stacks:zones: [us-central1-b, us-central1-a, us-central1-c]
