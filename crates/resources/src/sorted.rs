//! A sorted list that may hold an item twice.
//!
//! Most nodes have few allocations, and their lists are plain vectors. A long list is cut into runs,
//! which its copies share. So an edit moves one run at most, however crowded the node is.

use std::sync::Arc;

/// A run that grows past this is cut in two.
const LONGEST_RUN: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct Sorted<T> {
    /// All runs but the last. None of them is empty.
    earlier: Vec<Arc<Vec<T>>>,
    last: Vec<T>,
    len: usize,
}

impl<T> Default for Sorted<T> {
    fn default() -> Self {
        Self { earlier: Vec::new(), last: Vec::new(), len: 0 }
    }
}

/// Where the runs end depends on the order of the edits, and means nothing.
impl<T: PartialEq> PartialEq for Sorted<T> {
    fn eq(&self, other: &Self) -> bool {
        self.after(|_| false).eq(other.after(|_| false))
    }
}

impl<T: Eq> Eq for Sorted<T> {}

impl<T> Sorted<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Lists the items from the first for which `is_before` does not hold.
    pub(crate) fn after(&self, is_before: impl Fn(&T) -> bool) -> impl Iterator<Item = &T> {
        let (mut run, position) = self.locate(is_before);
        let mut items = self.run(run)[position..].iter();
        std::iter::from_fn(move || {
            if items.len() == 0 && run < self.earlier.len() {
                run += 1;
                items = self.run(run).iter();
            }
            items.next()
        })
    }

    /// Returns the run of the first item for which `is_before` does not hold, and its position there.
    fn locate(&self, is_before: impl Fn(&T) -> bool) -> (usize, usize) {
        let run = self.earlier.partition_point(|run| run.last().is_some_and(&is_before));
        (run, self.run(run).partition_point(is_before))
    }

    fn run(&self, run: usize) -> &[T] {
        self.earlier.get(run).map_or(&self.last, |run| run)
    }
}

impl<T: Ord + Clone> Sorted<T> {
    pub(crate) fn contains(&self, item: &T) -> bool {
        self.after(|other| other < item).next() == Some(item)
    }

    pub(crate) fn insert(&mut self, item: T) {
        let (run, position) = self.locate(|other| *other < item);
        self.len += 1;
        let items = self.run_mut(run);
        items.insert(position, item);
        if items.len() > LONGEST_RUN {
            let first_half = items.drain(..LONGEST_RUN / 2).collect();
            items.shrink_to_fit();
            self.earlier.insert(run, Arc::new(first_half));
        }
    }

    /// Removes one copy of the item, if there is any.
    pub(crate) fn remove(&mut self, item: &T) {
        let (run, position) = self.locate(|other| other < item);
        if self.run(run).get(position) != Some(item) {
            return;
        }
        self.len -= 1;
        self.run_mut(run).remove(position);
        if self.earlier.get(run).is_some_and(|run| run.is_empty()) {
            self.earlier.remove(run);
        }
    }

    fn run_mut(&mut self, run: usize) -> &mut Vec<T> {
        self.earlier.get_mut(run).map_or(&mut self.last, Arc::make_mut)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn items_come_and_go_as_in_one_vector_and_a_copy_keeps_its_own() {
        let (mut list, mut plain) = (Sorted::default(), Vec::new());
        let mut copies = Vec::new();
        for step in 0..12_000_u32 {
            // Every item comes several times, and one so often that it fills runs of its own.
            let item = if step % 5 == 0 { 300 } else { step.wrapping_mul(2_654_435_761) % 601 };
            let position = plain.partition_point(|other| *other < item);
            assert_eq!(list.contains(&item), plain.contains(&item));
            assert!(
                list.after(|other| *other < item).take(200).eq(plain[position..].iter().take(200))
            );
            if step < 3000 {
                list.insert(item);
                plain.insert(position, item);
            } else {
                list.remove(&item);
                if plain.get(position) == Some(&item) {
                    plain.remove(position);
                }
            }
            copies.extend((step % 500 == 0).then(|| (list.clone(), plain.clone())));
        }
        assert_eq!(list, Sorted::default());
        for (list, plain) in copies {
            assert!(list.len() == plain.len() && list.after(|_| false).eq(&plain));
        }
    }

    thread_local!(static CLONES: Cell<usize> = const { Cell::new(0) });

    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Counted(u32);

    impl Clone for Counted {
        fn clone(&self) -> Self {
            CLONES.set(CLONES.get() + 1);
            Self(self.0)
        }
    }

    #[test]
    fn an_edited_copy_of_a_long_list_copies_two_runs_at_most() {
        let mut list = Sorted::default();
        (0..10_000).for_each(|number| list.insert(Counted(number)));
        list.clone().remove(&Counted(5000));
        assert!((1..=2 * LONGEST_RUN).contains(&CLONES.get()), "{}", CLONES.get());
    }
}
