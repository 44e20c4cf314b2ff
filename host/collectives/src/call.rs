//! Names a collective.

/// What a collective is called in errors. It must be the same on every rank, and is checked to be.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// Such as "all_reduce".
    pub name: &'a str,
    /// Anything else that the ranks must agree on, such as a shape.
    pub about: &'a str,
}

impl<'a> Call<'a> {
    /// A call with nothing more to agree on.
    pub fn named(name: &'a str) -> Self {
        Self { name, about: "" }
    }
}
