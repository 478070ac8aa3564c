//! Folders as tar archives: making one, and reading one so that nothing in it can lead out of its folder.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs,
    io::{self, BufRead, Read},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use foldhash::HashMap;
use reach_schemas::{LARGEST_FILE, strict::quoted};
use tar::{Archive, Builder, Entry, EntryType, Header};

const LARGEST_UNPACKED: u64 = 4 * LARGEST_FILE;
const MOST_ENTRIES: usize = 500_000;
const LONGEST_PATH: usize = 2048;

/// The `tar` crate reads a long name or a PAX record into memory, whatever size it claims.
const LARGEST_HEADER: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Folder,
    File,
    Link,
}

/// The same texts always make the same bytes.
pub fn of_texts(files: &BTreeMap<String, String>) -> anyhow::Result<Bytes> {
    let mut builder = Builder::new(Vec::new());
    files.iter().try_for_each(|(path, text)| append_text(&mut builder, path, text))?;
    let archive = builder.into_inner()?;
    read(&archive[..], |_, _| Ok(()))?;
    Ok(archive.into())
}

pub fn append_text(builder: &mut Builder<impl io::Write>, path: &str, text: &str) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_size(text.len() as u64);
    header.set_mode(if text.starts_with("#!") { 0o755 } else { 0o644 });
    // Some tools refuse files from before 1980.
    header.set_mtime(1_000_000_000);
    builder.append_data(&mut header, path, text.as_bytes())
}

/// Lays an archive over what is in `folder`. Returns the paths of its files.
pub fn unpack(archive: impl BufRead, folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    read(archive, |entry, path| {
        let (target, kind) = (folder.join(path), entry.header().entry_type());
        // An earlier archive's links are safe only where they stand, so nothing is put through one.
        let is_link = |parent: &Path| !parent.as_os_str().is_empty() && folder.join(parent).is_symlink();
        ensure!(!path.ancestors().skip(1).any(is_link), "{} lies behind a link", shown(path));
        // The archive's own mode could shut us out of the folder.
        if kind.is_dir() {
            return Ok(fs::create_dir_all(target)?);
        }
        let replaced = fs::symlink_metadata(&target).ok().filter(fs::Metadata::is_file);
        entry.unpack_in(folder).with_context(|| format!("cannot unpack {}", shown(path)))?;
        if !kind.is_symlink() {
            // A script that is replaced stays executable.
            replaced.map(|replaced| fs::set_permissions(&target, replaced.permissions())).transpose()?;
            files.push(path.into());
        }
        Ok(())
    })?;
    Ok(files)
}

/// Checks each entry, then hands it to `visit` with its plain path. Returns the number of files.
pub fn read<'a>(
    mut archive: impl BufRead + 'a,
    mut visit: impl FnMut(&mut Entry<'_, Rationed<'_>>, &Path) -> anyhow::Result<()>,
) -> anyhow::Result<u64> {
    let source: Box<dyn Read + 'a> = match archive.fill_buf()? {
        [] => bail!("it is empty"),
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(archive)),
        _ => Box::new(archive),
    };
    let ration = Cell::new(LARGEST_HEADER);
    let mut archive = Archive::new(Rationed { source, ration: &ration });
    let (mut kinds, mut unpacked, mut entries) = (HashMap::default(), 0_u64, 0);
    for entry in archive.entries()? {
        // The library's own words can quote a whole header of binary.
        let mut entry = entry.ok().context("it is not a whole tar archive, plain or gzipped")?;
        (unpacked, entries) = (unpacked.saturating_add(entry.size()), entries + 1);
        ensure!(unpacked <= LARGEST_UNPACKED, "it unpacks to more than {LARGEST_UNPACKED} bytes");
        ensure!(entries.max(kinds.len()) <= MOST_ENTRIES, "it has more than {MOST_ENTRIES} entries");
        ration.set(entry.size() + LARGEST_HEADER);
        if let Some(path) = check(&entry, &mut kinds)? {
            visit(&mut entry, &path)?;
        }
        io::copy(&mut entry, &mut io::sink()).context("it is not a whole tar archive")?;
        ration.set(LARGEST_HEADER);
    }
    Ok(kinds.values().filter(|kind| **kind == Kind::File).count() as u64)
}

/// The entry's path without `./`. `None` for one that stands for no file.
///
/// `kinds` holds hashes of the paths so far, which keeps it small however long they are.
fn check(entry: &Entry<'_, impl Read>, kinds: &mut HashMap<u64, Kind>) -> anyhow::Result<Option<PathBuf>> {
    let key = |path: &Path, kinds: &HashMap<u64, Kind>| std::hash::BuildHasher::hash_one(kinds.hasher(), path);
    let (path, target) = (plain(&entry.path()?)?, entry.link_name()?.unwrap_or_default());
    let kind = match entry.header().entry_type() {
        EntryType::XGlobalHeader => return Ok(None),
        EntryType::Directory if path.as_os_str().is_empty() => return Ok(None),
        EntryType::Directory => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File,
        EntryType::Symlink => check_link(&path, &target).map(|()| Kind::Link)?,
        EntryType::Link if kinds.get(&key(&plain(&target)?, kinds)) == Some(&Kind::File) => Kind::File,
        EntryType::Link => bail!("the hard link {} names no file of the archive", shown(&path)),
        _ => bail!("{} is neither a file, a folder nor a link", shown(&path)),
    };
    for (depth, part) in path.ancestors().enumerate().filter(|(_, part)| !part.as_os_str().is_empty()) {
        let needed = if depth == 0 { kind } else { Kind::Folder };
        let known = kinds.insert(key(part, kinds), needed);
        ensure!(known.is_none_or(|known| known == needed), "{} lies behind a link, or where a file is", shown(&path));
        if known.is_some() {
            break;
        }
    }
    Ok(Some(path))
}

fn plain(path: &Path) -> anyhow::Result<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    let is_inside = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside, "the path {} leads out of the job's folder", shown(path));
    ensure!(path.as_os_str().len() <= LONGEST_PATH, "the path {} is too long", shown(path));
    Ok(parts.collect())
}

/// A link may climb through the folders that it lies in, and then only descend: a later `..` could follow another link.
pub fn check_link(path: &Path, target: &Path) -> anyhow::Result<()> {
    let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
    let climbed = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    let is_inside = climbed < path.components().count() && parts.all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside, "the link {} leads out of the job's folder, to {}", shown(path), shown(target));
    Ok(())
}

fn shown(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// A reader that fails once its ration is used up.
pub struct Rationed<'a> {
    source: Box<dyn Read + 'a>,
    ration: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.ration.set(self.ration.get().checked_sub(count as u64).ok_or(io::ErrorKind::InvalidData)?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Writes the names as they are, which the builder's own setters would refuse.
    fn archive(entries: &[(String, Option<String>)]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for (path, target) in entries {
            let mut header = Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o644);
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            if let Some(target) = target {
                header.set_entry_type(EntryType::Symlink);
                header.set_link_name_literal(target).unwrap();
            }
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    proptest! {
        #[test]
        fn nothing_that_is_unpacked_lies_or_leads_outside(
            layers in prop::collection::vec(
                prop::collection::vec(("[ab](/[ab]){0,2}", prop::option::of(r"(a|b|\.\.)(/(a|b|\.|\.\.)){0,2}")), 1..4),
                1..4,
            )
        ) {
            let outer = tempfile::tempdir().unwrap();
            let folder = outer.path().canonicalize().unwrap().join("a");
            fs::create_dir(&folder).unwrap();
            layers.iter().for_each(|entries| drop(unpack(&archive(entries)[..], &folder)));
            prop_assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);
            for entry in walkdir::WalkDir::new(&folder) {
                let resolved = entry.unwrap().path().canonicalize();
                prop_assert!(resolved.ok().is_none_or(|path| path.starts_with(&folder)));
            }
        }
    }
}
