// Modules and launches. The cubin is only inspected: what runs is the same source, compiled for the CPU.
#include <elf.h>

#include <cstring>

#include "kernel.h"

using namespace stand_in;

namespace {

struct Module {
  int device;
  // Every function in the cubin; null until it is asked for.
  std::map<std::string, CUfunction> functions;
};

struct Function {
  CUmodule module;
  Kernel kernel;
};

auto &modules = *new Handles<CUmodule, Module>{"module"};
auto &functions = *new Handles<CUfunction, Function>{"function"};

// The kernels add themselves while the library loads, perhaps before this file's variables are made.
auto &compiled_kernels() {
  static auto &kernels = *new std::map<std::string, Kernel>;
  return kernels;
}

template <class Entry>
Entry read_entry(const char *table, size_t index = 0) {
  Entry entry;
  memcpy(&entry, table + index * sizeof entry, sizeof entry);
  return entry;
}

std::map<std::string, CUfunction> functions_in_cubin(const char *image) {
  require(image && strncmp(image, ELFMAG, SELFMAG) == 0, CUDA_ERROR_INVALID_IMAGE, "the image is not a cubin");
  const auto header = read_entry<Elf64_Ehdr>(image);
  require(header.e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE, "the image is not a cubin");
  const unsigned architecture = (header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0)) & 0xff;
  require(architecture == 90, CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for sm_", architecture, ", not sm_90");
  std::map<std::string, CUfunction> found;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const auto section = read_entry<Elf64_Shdr>(image + header.e_shoff, index);
    if (section.sh_type != SHT_SYMTAB) continue;
    const char *names = image + read_entry<Elf64_Shdr>(image + header.e_shoff, section.sh_link).sh_offset;
    for (size_t entry = 0; entry < section.sh_size / sizeof(Elf64_Sym); ++entry) {
      const auto symbol = read_entry<Elf64_Sym>(image + section.sh_offset, entry);
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) found[names + symbol.st_name] = nullptr;
    }
  }
  return found;
}

}  // namespace

bool stand_in::add_kernel(Kernel kernel) { return compiled_kernels().emplace(kernel.name, kernel).second; }

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
  return driver_call(__func__, [&](Lock &) {
    const int device = current_device();
    *handle = modules.add(std::make_shared<Module>(device, functions_in_cubin(static_cast<const char *>(image))));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return driver_call(__func__, [&](Lock &) {
    require_current(modules.get(handle)->device, "module");
    modules.live.erase(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
  return driver_call(__func__, [&](Lock &) {
    auto module = modules.get(handle);
    require_current(module->device, "module");
    require(module->functions.contains(name), CUDA_ERROR_NOT_FOUND, "the cubin has no function ", name);
    require(compiled_kernels().contains(name), CUDA_ERROR_NOT_FOUND, "the stand-in was built without ", name);
    CUfunction &known = module->functions[name];
    if (!known) known = functions.add(std::make_shared<Function>(handle, compiled_kernels()[name]));
    *function = known;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream_handle,
                        void **parameters, void **extra) {
  return driver_call(__func__, [&](Lock &lock) {
    auto stream = current_stream(stream_handle);
    const auto [module, kernel] = *functions.get(handle);
    require_current(modules.get(module)->device, "module");
    require_value(blocks >= 1 && blocks <= INT_MAX, kernel.name, " has a grid of ", blocks, " blocks");
    require_value(threads >= 1 && threads <= 1024, kernel.name, " has a block of ", threads, " threads");
    require_value(kernel.argument_bytes <= MAX_ARGUMENT_BYTES, kernel.name, " has ", kernel.argument_bytes,
                  " bytes of arguments");
    require_value(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 && !shared_bytes && !extra,
                  "the stand-in models one dimension, and neither dynamic shared memory nor `extra`");
    require_value(parameters && parameters[0], kernel.name, " has no arguments");
    const char *arguments = static_cast<const char *>(parameters[0]);
    Launch launch{kernel, blocks, threads, {arguments, arguments + kernel.argument_bytes}};
    ++state.launches;
    stream->enqueue(lock, kernel.name,
                    [=](Lock &lock, const Operation &operation) { run_kernel(lock, operation, launch); });
  });
}
