//! The last few things that were loaded and cannot change, for whoever asks for them next.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// The latest one used comes first.
pub struct Recent<K, V, const KEPT: usize>(Mutex<VecDeque<(K, Arc<OnceCell<V>>)>>);

impl<K, V, const KEPT: usize> Default for Recent<K, V, KEPT> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq, V: Clone, const KEPT: usize> Recent<K, V, KEPT> {
    /// Those who ask at the same time share one load. A failure is not kept.
    pub async fn get_or_load<E>(&self, key: K, load: impl Future<Output = Result<V, E>>) -> Result<V, E> {
        self.cell(key).get_or_try_init(|| load).await.cloned()
    }

    fn cell(&self, key: K) -> Arc<OnceCell<V>> {
        let mut cells = self.0.lock();
        let known = cells.iter().position(|(known, _)| *known == key).and_then(|place| cells.remove(place));
        let cell = known.map(|(_, cell)| cell).unwrap_or_default();
        cells.push_front((key, cell.clone()));
        cells.truncate(KEPT);
        cell
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[tokio::test]
    async fn keeps_what_was_used_last_and_no_failure() {
        let recent = Recent::<char, u8, 2>::default();
        let ask = |key, loaded: Result<u8, ()>| recent.get_or_load(key, ready(loaded));
        assert_eq!(ask('a', Err(())).await, Err(()));
        for (key, loaded, expected) in [('a', 1, 1), ('b', 2, 2), ('a', 3, 1), ('c', 4, 4), ('a', 5, 1), ('b', 6, 6)] {
            assert_eq!(ask(key, Ok(loaded)).await, Ok(expected));
        }
    }
}
