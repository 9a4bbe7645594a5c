# Several GPUs in one machine, in bf16. Give their count: accelerate launch --num_processes N ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: all
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: bf16
