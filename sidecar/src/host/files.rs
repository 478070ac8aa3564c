//! Files that only their owner may read, and locks that end with the process.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::Write,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::Context;

pub fn create_private_folder(path: &Path) -> anyhow::Result<()> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    let create = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        missing.into_iter().try_for_each(sync)
    };
    create().with_context(|| format!("cannot create the folder {}", path.display()))
}

/// Makes a file or folder, and its name, survive a power cut.
pub fn sync(path: &Path) -> std::io::Result<()> {
    File::open(path)?.sync_all()?;
    sync_name(path)
}

fn sync_name(path: &Path) -> std::io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(folder.unwrap_or(Path::new(".")))?.sync_all()
}

/// After a power cut, `to` is the whole file or what it was before.
pub fn move_durably(from: &Path, to: &Path) -> anyhow::Result<()> {
    let moved = sync(from).and_then(|()| fs::rename(from, to)).and_then(|()| sync_name(to));
    moved.with_context(|| format!("cannot write {}", to.display()))
}

/// Replaces the file in one step, with mode 0600, and syncs it.
pub fn write_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    write_private_with(path, content, |_| Ok(())).map(drop)
}

/// As [`write_private`]. The file is locked from the moment it appears until the result is dropped.
pub fn write_private_locked(path: &Path, content: &[u8]) -> anyhow::Result<File> {
    write_private_with(path, content, File::lock)
}

fn write_private_with(path: &Path, content: &[u8], prepare: fn(&File) -> std::io::Result<()>) -> anyhow::Result<File> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        prepare(file.as_file())?;
        let file = file.persist(path).map_err(|failed| failed.error)?;
        sync_name(path).map(|()| file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Takes the lock, unless another process holds it.
pub fn try_lock(path: &Path) -> anyhow::Result<Option<File>> {
    let cannot = || format!("cannot lock {}", path.display());
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(path).with_context(cannot)?;
    if_unlocked(file).with_context(cannot)
}

/// Locks it, unless someone else has.
pub fn if_unlocked(file: File) -> std::io::Result<Option<File>> {
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Whether a living process holds the file's lock.
pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// A text file as editors save it: UTF-8, or whatever its byte order mark says.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(!malformed, "{} is not UTF-8 text: save it as UTF-8", path.display());
    Ok(text.into_owned())
}

pub fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
    device(folder).zip(device(&folder.join(".."))).is_some_and(|(own, parents)| own != parents)
}
