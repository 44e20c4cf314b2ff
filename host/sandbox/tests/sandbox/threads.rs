//! A guest does not depend on the thread that calls it.

use std::thread;

use serde_json::json;

use crate::support::{assert_mentions, fault, faulted, misfit, reduce, refusal, rogue, uniform};

const STANDARD_FLOATS: &str = "subnormal=00400000 nan=7fc00000";

#[test]
fn a_stack_overflow_is_a_fault_even_for_a_caller_with_little_stack() {
    let caller = thread::Builder::new().stack_size(64 << 10).spawn(|| fault(&mut misfit("overflow-stack")));
    assert_mentions(caller.unwrap().join().unwrap(), &["overflowed its stack"]);
}

#[test]
fn a_codec_needs_no_more_than_2_mib_of_its_callers_stack() {
    let overflow = || faulted(reduce(&mut *rogue(json!({ "behaviour": "overflow-stack" })), &[vec![1.0]]));
    let caller = thread::Builder::new().stack_size(2 << 20).spawn(overflow);
    assert_mentions(caller.unwrap().join().unwrap(), &["overflowed its stack"]);
}

#[test]
fn nans_are_canonical() {
    assert_eq!(refusal(&mut misfit("report-floats"), &uniform(1, 4)), STANDARD_FLOATS);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn a_caller_that_flushes_subnormals_does_not_change_a_result() {
    const FLUSHING_MXCSR: u32 = 0x9fc0;
    let caller = thread::spawn(|| {
        // SAFETY: it reads four bytes from a live reference, and this thread does no floating-point work of its own.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &FLUSHING_MXCSR, options(nostack, readonly)) };
        let mean = reduce(&mut *rogue(json!({})), &[vec![f32::MIN_POSITIVE], vec![0.0]]).unwrap();
        (refusal(&mut misfit("report-floats"), &uniform(1, 4)), mean[0].to_bits())
    });
    assert_eq!(caller.join().unwrap(), (STANDARD_FLOATS.into(), 0x0040_0000));
}
