//! What a guest may use. docs/policies.md lists the same figures.

use wasmtime::{ResourceLimiter, Result, ensure};

/// The length of the longest component that is accepted.
pub const MAX_COMPONENT_BYTES: usize = 64 << 20;

/// For each call; about one unit an instruction.
pub(crate) const FUEL: u64 = 2_000_000_000;

/// Over all memories of an instance.
pub(crate) const MEMORY_BYTES: usize = 256 << 20;

/// Over all tables of an instance.
const TABLE_ELEMENTS: usize = 100_000;

/// Of each: core instances, memories and tables in a component.
const PARTS: usize = 32;

/// The native stack that guest code may take.
pub(crate) const STACK_BYTES: usize = 1 << 20;

/// What a guest may hand the host at once, as arguments or as a result.
pub(crate) const TRANSFER_BYTES: usize = 4 << 20;

/// For each call to the guest. Fuel does not count the host's work, so this does.
const HOST_CALLS: usize = 10_000_000;

/// Passing this many bytes counts as one more call to the host.
const BYTES_A_HOST_CALL: usize = 64;

/// How many buckets, and how many entries, a plan may hold. The slack lets a plan with repeats reach the reducer,
/// which names the parameters at fault.
pub(crate) fn plan_length(parameters: usize) -> usize {
    parameters.saturating_mul(2).saturating_add(1024)
}

/// The calls to the host during one call to the guest.
#[derive(Default)]
pub(crate) struct HostCalls(usize);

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
pub(crate) struct Footprint {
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
        PARTS
    }
}
