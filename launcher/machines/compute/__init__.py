"""TPUs from Compute Engine, and flex-start GPU VMs: single VMs or managed groups, made from a template."""
