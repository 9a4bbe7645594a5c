# Two CPU processes that train one model. For more, add --num_processes N to `accelerate launch`.
#
# MULTI_GPU is no mistake: it makes Accelerate start the processes with torchrun, while MULTI_CPU
# silently starts one unless MPI is set up. On a machine that has a GPU, Apple's included, also
# set ACCELERATE_USE_CPU=1: this way of launching does not pass `use_cpu` on.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: true
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: "no"
