# For a TPU Research Cloud grant of v4. Match the type, zone and tier to your grant's letter: any other bills in full.
config:
  # tpu-stacks:spot: false # for the grant's on-demand chips
  tpu-stacks:accelerator: v4-32
  tpu-stacks:hourlyRate: "0" # the chips are free; the bucket, the addresses and the cloud watcher are not
  tpu-stacks:queued: true # grantees report that queued requests are covered
  tpu-stacks:zones: [us-central2-b]
