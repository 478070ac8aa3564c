//! Which files of a folder go into a bundle, and packing them.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use ignore::WalkBuilder;
use reach_schemas::{LARGEST_FILE, check_path};
use tar::{Builder, HeaderMode};

use crate::jobs::archive::check_link;

/// Settings files hold the keys to people's models and servers.
const NEVER_SENT: [&str; 3] = [".git", ".openags", ".agent-reach"];

pub struct Folder {
    root: PathBuf,
    /// Relative paths in order, each with its size; `None` for a folder.
    pub entries: Vec<(PathBuf, Option<u64>)>,
}

/// Only Git reads its settings in full, with their includes, quotes and a repository's own.
fn excludes_file(folder: &Path) -> Option<PathBuf> {
    let asking =
        Command::new("git").args(["config", "--path", "--null", "core.excludesFile"]).current_dir(folder).output();
    let printed = asking.ok()?.stdout;
    Some(folder.join(OsStr::from_bytes(printed.strip_suffix(b"\0")?)))
}

impl Folder {
    pub fn whole(root: &Path, data_dir: Option<PathBuf>) -> anyhow::Result<Self> {
        Self::walk(root, data_dir, None)
    }

    /// Without what `.gitignore` names, and without the `data_dir`, which holds the mesh's credentials.
    fn walk(root: &Path, data_dir: Option<PathBuf>, only: Option<Vec<PathBuf>>) -> anyhow::Result<Self> {
        let root = root
            .canonicalize()
            .ok()
            .filter(|root| root.is_dir())
            .with_context(|| format!("{} is not a folder", root.display()))?;
        let data_dir = data_dir.and_then(|folder| folder.canonicalize().ok());
        // A job that submits another runs in the workers' folder.
        ensure!(
            !data_dir
                .as_ref()
                .is_some_and(|folder| root.starts_with(folder) && !root.starts_with(folder.join("workers"))),
            "{} is in the data folder, which holds the mesh's credentials",
            root.display()
        );
        let top = root.ancestors().find(|folder| folder.join(".git").exists());
        let is_in_repository = top.is_some();
        let mut walk = WalkBuilder::new(&root);
        // The user's own patterns count from there.
        walk.current_dir(top.unwrap_or(&root));
        if let Some(file) = excludes_file(&root) {
            // Git too passes over a missing file and a malformed line.
            let _ = walk.git_global(false).add_ignore(file);
        }
        walk.hidden(false)
            .ignore(false)
            .require_git(is_in_repository)
            .parents(is_in_repository)
            .sort_by_file_name(Ord::cmp);
        let only: Option<Vec<_>> = only.map(|files| files.iter().map(|file| root.join(file)).collect());
        walk.filter_entry(move |entry| {
            only.as_ref().is_none_or(|files| files.iter().any(|file| file.starts_with(entry.path())))
                && !NEVER_SENT.iter().any(|name| entry.file_name() == *name)
                && Some(entry.path()) != data_dir.as_deref()
        });
        let mut entries = Vec::new();
        for entry in walk.build() {
            let entry = match entry {
                Ok(entry) if entry.depth() > 0 => entry,
                Err(error) if error.io_error().is_some() => return Err(error.into()),
                // The root itself, or a malformed pattern.
                _ => continue,
            };
            let (path, file) = (entry.path().strip_prefix(&root)?.to_owned(), entry.metadata()?);
            if file.is_symlink() {
                let next_step = "name it in .gitignore, or give the worker that data with --mount";
                check_link(&path, &fs::read_link(entry.path())?)
                    .map_err(|cause| anyhow::anyhow!("{cause}: {next_step}"))?;
            }
            if file.is_dir() || file.is_file() || file.is_symlink() {
                entries.push((path, (!file.is_dir()).then_some(file.len())));
            }
        }
        Self { root, entries }.checked()
    }

    /// The files of the current folder that are words of the command.
    pub fn named_by(command: &[String], data_dir: Option<PathBuf>) -> anyhow::Result<Option<Self>> {
        let is_file =
            |word: &&String| check_path(word).is_ok() && fs::symlink_metadata(word).is_ok_and(|file| file.is_file());
        let files: Vec<_> = command.iter().filter(is_file).map(PathBuf::from).collect();
        let folder = (!files.is_empty()).then(|| Self::walk(".".as_ref(), data_dir, Some(files))).transpose()?;
        for left_out in command.iter().filter(is_file).filter(|word| {
            !folder.iter().flat_map(|folder| &folder.entries).any(|(path, _)| Path::new(word).ends_with(path))
        }) {
            eprintln!("{left_out} is not sent: Git ignores it, or it holds settings.");
        }
        Ok(folder.filter(|folder| folder.entries.iter().any(|(_, size)| size.is_some())))
    }

    fn checked(self) -> anyhow::Result<Self> {
        let largest = self
            .entries
            .iter()
            .max_by_key(|(_, size)| *size)
            .map(|(path, _)| path.display().to_string())
            .unwrap_or_default();
        ensure!(
            self.packed_size() <= LARGEST_FILE,
            "the files are larger than the limit of {LARGEST_FILE} bytes; the largest is {largest}. Name data in .gitignore, and give it to the worker with --mount"
        );
        Ok(self)
    }

    /// About.
    pub fn packed_size(&self) -> u64 {
        self.entries.iter().map(|(_, size)| 512 + size.unwrap_or(0).next_multiple_of(512)).sum()
    }

    /// The same files always make the same bytes, by which a repeated submission is known.
    pub fn pack(&self, to: impl io::Write) -> anyhow::Result<()> {
        // A builder ends its archive when dropped, which would make one that lacks a file look whole.
        let mut builder = std::mem::ManuallyDrop::new(Builder::new(to));
        builder.mode(HeaderMode::Deterministic);
        builder.follow_symlinks(false);
        builder.sparse(false);
        for (path, _) in &self.entries {
            builder
                .append_path_with_name(self.root.join(path), path)
                .with_context(|| format!("cannot send {}", path.display()))?;
        }
        Ok(std::mem::ManuallyDrop::into_inner(builder).into_inner()?.flush()?)
    }
}
