//! How large each store may grow.
//!
//! A size that an operator chose stands. The others are their defaults, or equal fractions of those if the server has
//! less room. A store never gets less than it holds, since the server would make room by dropping messages.

use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::{
    Bus, BusError, Store, StoreName, account::AccountLimits, layout::Capacity, sizing_lock::SizingLock, store::Info,
};

/// Below this, a store would be of no use.
const MIN_SIZE: u64 = 256 * 1024;

/// A client cannot see how much room the server has, so it asks for less and less.
const STEP: f64 = 0.75;

/// In a stream's metadata: the `max_bytes` that we chose. A stream with any other was sized by somebody else.
const AUTO_SIZE: &str = "reach.auto-size";

/// A store whose size is ours to choose.
struct AutoSized {
    store: Store,
    default: u64,
    /// What it had before. It only grows.
    floor: u64,
    /// `None` while it does not exist.
    info: Option<Info>,
}

fn auto_size(max_bytes: i64) -> Value {
    json!({"max_bytes": max_bytes, "metadata": {AUTO_SIZE: max_bytes.to_string()}})
}

fn is_auto_sized(info: &Info) -> bool {
    info.config["metadata"][AUTO_SIZE].as_str().and_then(|size| size.parse().ok()) == info.config["max_bytes"].as_i64()
}

impl Bus {
    /// Creates the stores that have a size, and gives them the room that there is.
    pub async fn size_stores(&self) -> Result<(), BusError> {
        let _one_at_a_time = self.0.sizing.lock().await;
        let limits = self.account().await?.limits;
        // Such an account gives each stream its size at creation, and the lock's own store is one of them.
        if limits.max_bytes_required {
            return self.size_each(&limits).await;
        }
        if self.has_default_sizes().await? {
            return Ok(());
        }
        let lock = SizingLock::take(self).await?;
        let sized = self.size_each(&limits).await;
        lock.release().await;
        sized
    }

    async fn has_default_sizes(&self) -> Result<bool, BusError> {
        let has_default = async |name: StoreName| match name.spec().capacity {
            Capacity::Unbounded(_) => Ok(true),
            Capacity::Bounded(_) if self.0.storage.of(name).is_some() => Ok(false),
            Capacity::Bounded(default) => {
                let info = Store::new(self, name).info().await?;
                Ok::<_, BusError>(info.and_then(|info| info.capacity()) == Some(default))
            }
        };
        Ok(try_join_all(StoreName::all().map(has_default)).await?.into_iter().all(|is_default| is_default))
    }

    async fn size_each(&self, limits: &AccountLimits) -> Result<(), BusError> {
        let bounded = StoreName::all().filter_map(|name| match name.spec().capacity {
            Capacity::Bounded(default) => Some((name, default)),
            Capacity::Unbounded(default) => limits.max_bytes_required.then_some((name, default)),
        });
        let found = try_join_all(bounded.map(|(name, default)| self.find_store(name, default, limits))).await?;
        let mut stores: Vec<_> = found.into_iter().flatten().collect();
        share_room(&mut stores, limits).await
    }

    /// `None` for a store whose size is settled.
    async fn find_store(
        &self,
        name: StoreName,
        mut default: u64,
        limits: &AccountLimits,
    ) -> Result<Option<AutoSized>, BusError> {
        let store = Store::new(self, name);
        let mut info = store.info().await?;
        // A server that is short of room starts without some streams, and gives their messages to new ones of the same
        // name. So a stream is created without a limit, and gets one when we know what it holds.
        if info.is_none() && !limits.max_bytes_required {
            info = Some(store.create(limits, auto_size(-1)).await?);
        }
        if let Some((size, flag)) = self.0.storage.of(name) {
            return match set_chosen_size(&store, info, size, limits).await {
                Err(BusError::Full) => Err(BusError::Refused(format!(
                    "it has no room for that {flag}. Lower it, free disk space, or raise the server's max_file_store"
                ))),
                outcome => outcome.map(|()| None),
            };
        }
        if limits.storage_max_stream_bytes > 0 {
            default = default.min(limits.storage_max_stream_bytes as u64);
        }
        let floor = info.as_ref().and_then(Info::capacity).unwrap_or(0);
        // No flag sets these, so a size without our mark is one that version 0.1.0 chose.
        let has_flag = matches!(name, StoreName::Files | StoreName::Tasks | StoreName::Blobs);
        let is_ours = |info: &Info| is_auto_sized(info) || (!has_flag && info.config["metadata"][AUTO_SIZE].is_null());
        Ok(info.as_ref().is_none_or(is_ours).then_some(AutoSized { store, default, floor, info }))
    }
}

async fn set_chosen_size(store: &Store, info: Option<Info>, size: u64, limits: &AccountLimits) -> Result<(), BusError> {
    let Some(info) = info else { return store.create(limits, json!({"max_bytes": size})).await.map(drop) };
    let needed = size.max(info.state.bytes / 4 * 5);
    let is_right = info.capacity().is_some_and(|current| (size..=needed).contains(&current));
    if !is_right || is_auto_sized(&info) {
        store.update(&info, json!({"max_bytes": needed, "metadata": {AUTO_SIZE: "no"}})).await?;
    }
    Ok(())
}

async fn share_room(stores: &mut [AutoSized], limits: &AccountLimits) -> Result<(), BusError> {
    let mut fraction = 1.0;
    loop {
        match resize_all(stores, fraction, limits).await {
            Ok(()) if fraction == 1.0 => return Ok(()),
            Ok(()) => break,
            Err(BusError::Full) if stores.iter().any(|store| store.share(fraction) > MIN_SIZE) => fraction *= STEP,
            Err(BusError::Full) => return go_on_without_room(stores),
            Err(error) => return Err(error),
        }
    }
    // That was about all that the server has, and the stores without a size need room too.
    resize_all(stores, fraction * STEP, limits).await?;
    let sizes: Vec<_> = stores.iter().map(AutoSized::describe).collect();
    tracing::warn!(
        "NATS has too little room for the stores' default sizes, so they share what there is: {}",
        sizes.join(", ")
    );
    Ok(())
}

/// What is stored must stay within reach, so only a store that could not be created is an error.
fn go_on_without_room(stores: &[AutoSized]) -> Result<(), BusError> {
    let advice = "it has no room for a mesh's stores. Free disk space, or raise max_file_store for the server and \
        max_file for the account";
    if stores.iter().any(|store| store.info.is_none()) {
        return Err(BusError::Refused(advice.into()));
    }
    tracing::warn!("NATS will refuse new work: {advice}");
    Ok(())
}

/// The largest store comes first, so most fractions that are too large fail without changing anything.
async fn resize_all(stores: &mut [AutoSized], fraction: f64, limits: &AccountLimits) -> Result<(), BusError> {
    for store in stores {
        store.resize(fraction, limits).await?;
    }
    Ok(())
}

impl AutoSized {
    fn share(&self, fraction: f64) -> u64 {
        ((self.default as f64 * fraction) as u64).max(MIN_SIZE)
    }

    async fn resize(&mut self, fraction: f64, limits: &AccountLimits) -> Result<(), BusError> {
        let size = self.share(fraction).max(self.floor);
        let Some(info) = &self.info else {
            self.info = Some(self.store.create(limits, auto_size(size as i64)).await?);
            return Ok(());
        };
        // One that had a size before holds no more than that.
        let held = if self.floor == 0 { info.state.bytes } else { 0 };
        let size = size.max(held + held / 2);
        if info.capacity() != Some(size) {
            self.info = Some(self.store.update(info, auto_size(size as i64)).await?);
        }
        Ok(())
    }

    fn describe(&self) -> String {
        let size = self.info.as_ref().and_then(Info::capacity).unwrap_or(0);
        format!("{} {}", self.store.0.spec.name, bytesize::ByteSize(size))
    }
}
