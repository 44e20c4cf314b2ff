//! A *program* turns the ranks' gradients of one parameter into one result, by a list of operations without loops.

mod check;
mod operation;

pub use operation::{Instruction, Kind, Operation, Program, RankFold, Slot, SlotKind};
