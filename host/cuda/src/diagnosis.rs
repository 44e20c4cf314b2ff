//! What this machine has of the things that the CUDA path needs.

use bucketline_collectives::Result;

use crate::driver::describe_driver;
use crate::{kernels, nccl};

/// For the driver, each device, NCCL and NVRTC: its name, and what was found or why it cannot be used.
pub fn diagnose() -> Vec<(String, Result<String>)> {
    let driver = describe_driver();
    let mut findings = vec![("driver".to_owned(), driver.clone().map(|(version, _)| format!("for CUDA {version}")))];
    for (ordinal, (name, architecture)) in
        driver.map(|(_, devices)| devices).unwrap_or_default().into_iter().enumerate()
    {
        let usable = kernels::compile("poison", architecture).map(|_| format!("{name}, sm_{architecture}"));
        findings.push((format!("device {ordinal}"), usable));
    }
    findings.extend([("NCCL".into(), nccl::version()), ("NVRTC".into(), kernels::nvrtc_version())]);
    findings
}
