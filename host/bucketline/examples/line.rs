//! The smallest trainer: fits a line to points that are spread over the ranks.
//!
//! Start it with `torchrun --no-python --nproc-per-node 3 target/release/examples/line`.

use std::time::Duration;

use bucketline::{Error, Group, Reducer};

fn main() -> Result<(), Error> {
    let group = Group::from_env(Duration::from_secs(60))?;
    let mut reducer = Reducer::builder(&group).dense::<f64>("line", &[2]).build()?;

    // One point a rank, so that no rank can find the line alone.
    let x = group.rank() as f64 / group.size() as f64;
    let y = 3.0 * x - 1.0;
    let (mut slope, mut offset) = (0.0, 0.0);
    for _ in 0..500 {
        let miss = slope * x + offset - y;
        let mut gradient = [miss * x, miss];
        let mut step = reducer.step()?;
        step.dense("line", &mut gradient)?;
        step.finish()?;
        slope -= gradient[0];
        offset -= gradient[1];
    }
    println!("rank {}: y = {slope:.3} x {offset:+.3}", group.rank());
    Ok(())
}
