# Several machines, in bf16. Run this on each, with its own rank; all must see the run folder:
#
#   accelerate launch --config_file accelerate_configs/multi_node.yaml \
#       --machine_rank RANK --main_process_ip ADDRESS_OF_RANK_0 train_vae.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: all
num_machines: 2
num_processes: 16  # over all machines
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
