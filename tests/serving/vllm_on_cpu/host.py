from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def is_sleep_mode_available(cls):
        return True

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm_on_cpu.worker.Communicator"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "vllm_on_cpu.worker.Worker"
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = []
        config.kernel_config.enable_jit_warmup = False
