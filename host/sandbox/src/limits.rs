//! What a policy may use. docs/policies.md lists the same figures.

use wasmtime::{ResourceLimiter, Result, ensure};

/// The longest name of an upload.
pub const NAME_BYTES: usize = 64;

/// The uploads in a library, counting those that were replaced.
pub const UPLOADS: usize = 1024;

/// Their total length.
pub const UPLOADED_BYTES: usize = 1 << 30;

/// The longest schema of a config.
pub const SCHEMA_BYTES: usize = 64 << 10;

/// The compiler processes at once.
pub const COMPILERS: usize = 4;

/// The processor time of each.
pub const COMPILE_CPU_SECONDS: u64 = 120;

/// The time that each may take. It runs at low priority, so this is well over its processor time.
pub const COMPILE_SECONDS: u64 = 600;

/// The memory of each, beyond what its command takes to start.
pub const COMPILE_MEMORY_BYTES: u64 = 2 << 30;

/// The compiled code of one component, and also that of all which are kept in memory for later.
pub const CODE_BYTES: u64 = 512 << 20;

/// The compiled components that are kept in memory for later.
pub const COMPILED_KEPT: usize = 64;

/// For each call but `encode` and `combine`; about one unit an instruction.
pub const FUEL: u64 = 2_000_000_000;

/// For `encode` of a chunk of so many values.
pub fn encode_fuel(values: usize) -> u64 {
    20_000_000 + 2000 * values as u64
}

/// For `combine` of a chunk of so many values from so many ranks.
pub fn combine_fuel(values: usize, ranks: usize) -> u64 {
    encode_fuel(values) + 300 * values as u64 * ranks as u64
}

/// The innermost frames that a fault shows.
pub const BACKTRACE_FRAMES: usize = 24;

/// The WASI streams and pollables that an instance may hold.
pub const WASI_HANDLES: usize = 1024;

/// Over all memories of an instance.
pub const MEMORY_BYTES: usize = 256 << 20;

/// Over all tables of an instance.
const TABLE_ELEMENTS: usize = 100_000;

/// In a component. Each reserves the address space of the whole limit.
const MEMORIES: usize = 8;

/// Of each: core instances and tables in a component.
const PARTS: usize = 128;

/// The native stack that guest code may take.
pub const STACK_BYTES: usize = 512 << 10;

/// What a guest may hand the host at once, as arguments or as a result.
pub const TRANSFER_BYTES: usize = 8 << 20;

/// For each call to the guest. Fuel does not count the host's work, so this does.
const HOST_CALLS: usize = 10_000_000;

/// Passing this many bytes counts as one more call to the host.
const BYTES_A_HOST_CALL: usize = 64;

/// How many buckets, and how many entries, a plan may hold. The slack lets a plan with repeats reach the reducer,
/// which names the parameters at fault.
pub fn plan_length(parameters: usize) -> usize {
    parameters.saturating_mul(2).saturating_add(1024)
}

/// The calls to the host during one call to the guest.
#[derive(Default)]
pub struct HostCalls(usize);

impl HostCalls {
    /// Counts a call that passes `bytes`.
    pub fn count(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.saturating_add(1 + bytes / BYTES_A_HOST_CALL);
        ensure!(self.0 <= HOST_CALLS, "it called the host more than {HOST_CALLS} times; look for an endless loop");
        Ok(())
    }
}

/// Totals an instance's memories and tables, which wasmtime's own limiter counts one by one.
///
/// Growth past a limit traps, so that the fault names the limit and not the guest's allocator.
#[derive(Default)]
pub struct Footprint {
    memory_bytes: usize,
    table_elements: usize,
}

impl ResourceLimiter for Footprint {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.memory_bytes = self.memory_bytes.saturating_add(desired.saturating_sub(current));
        ensure!(self.memory_bytes <= MEMORY_BYTES, "it asked for more than {} MiB of memory", MEMORY_BYTES >> 20);
        Ok(true)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.table_elements = self.table_elements.saturating_add(desired.saturating_sub(current));
        ensure!(self.table_elements <= TABLE_ELEMENTS, "it asked for more than {TABLE_ELEMENTS} table elements");
        Ok(true)
    }

    fn instances(&self) -> usize {
        PARTS
    }

    fn tables(&self) -> usize {
        PARTS
    }

    fn memories(&self) -> usize {
        MEMORIES
    }
}
