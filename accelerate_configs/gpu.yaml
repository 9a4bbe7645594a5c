# One GPU, in float32.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: false
num_machines: 1
num_processes: 1
mixed_precision: "no"
