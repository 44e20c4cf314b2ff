//! Keeps a forked child, such as a DataLoader worker, from tearing down what belongs to its parent.

use std::{mem, process};

/// A value that only the process that made it drops. A child has none of the parent's threads, so a destructor that
/// joins one, or takes a lock that one held at the fork, would wait for ever.
pub struct ProcessBound<T> {
    value: Option<T>,
    owner: u32,
}

impl<T> ProcessBound<T> {
    /// Binds `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: Some(value), owner: process::id() }
    }

    /// The value, unless this is a forked child.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.owner == process::id())
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.owner != process::id() {
            mem::forget(self.value.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process;
    use std::rc::Rc;

    use super::ProcessBound;

    #[test]
    fn only_the_owner_uses_and_drops_the_value() {
        let value = Rc::new(());
        assert!(ProcessBound::new(Rc::clone(&value)).get().is_some());
        assert_eq!(Rc::strong_count(&value), 1);

        let inherited = ProcessBound { value: Some(Rc::clone(&value)), owner: process::id() + 1 };
        assert!(inherited.get().is_none());
        drop(inherited);
        assert_eq!(Rc::strong_count(&value), 2);
    }
}
