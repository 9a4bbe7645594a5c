# One CPU process, which uses every core.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_machines: 1
num_processes: 1
mixed_precision: "no"
