//! Merging learned rules into a file that the user may have edited, and that others may share.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg, OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};
use passt_rules::{Action, Pattern, Policy, Rule};

use crate::error::{Context, Result, ensure};

/// A file of rules, known by its folder, so that it can be replaced.
pub(crate) struct RulesFile {
    folder: File,
    name: OsString,
    /// The lines that the last update added. The next one may have tidier ones for them.
    added: HashSet<String>,
}

impl RulesFile {
    /// `path` has no symbolic links.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let place = path
            .parent()
            .zip(path.file_name())
            .filter(|_| path.is_file());
        let (folder, name) = place.ok_or("it is not a regular file")?;
        Ok(Self {
            folder: File::open(folder)?,
            name: name.into(),
            added: HashSet::new(),
        })
    }

    pub(crate) const fn folder(&self) -> &File {
        &self.folder
    }

    /// Makes the file allow `rules` too. A reader sees the old file or the new one.
    pub(crate) fn update(&mut self, rules: &[Pattern]) -> Result {
        let _turn = Flock::lock(self.folder.try_clone()?, FlockArg::LockExclusive)
            .map_err(|(_, error)| error)?;
        let (mut old, mut permissions) = (Vec::new(), None);
        match self.open_at(&self.name, OFlag::O_RDONLY | OFlag::O_NONBLOCK) {
            Ok(file) => {
                permissions = Some(file.metadata()?.permissions());
                file.take(Policy::MAX_TEXT as u64 + 1)
                    .read_to_end(&mut old)?;
            }
            Err(Errno::ENOENT) => {}
            Err(error) => return Err(error.into()),
        }
        let (new, added) = merge(&old, &self.added, rules);
        ensure(
            new.len().max(old.len()) <= Policy::MAX_TEXT,
            "it would be too long for --rules",
        )?;
        if new != old {
            self.replace(|mut file| {
                file.write_all(&new)?;
                permissions
                    .map(|kept| file.set_permissions(kept))
                    .transpose()?;
                file.sync_all()
            })?;
        }
        self.added = added;
        Ok(())
    }

    /// Fails if an update would, for want of rights.
    pub(crate) fn check_access(&self) -> Result {
        self.open_at(&self.name, OFlag::O_RDONLY)?;
        let (temporary, _) = (self.create_temporary())
            .context("it is replaced as a whole, so its folder must be writable")?;
        Ok(unlinkat(
            &self.folder,
            &*temporary,
            UnlinkatFlags::NoRemoveDir,
        )?)
    }

    fn create_temporary(&self) -> io::Result<(OsString, File)> {
        let number = u64::from_ne_bytes(passt_linux::random_bytes()?);
        let name = OsString::from(format!(".learn-{number:x}"));
        let file = self.open_at(&name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        Ok((name, file))
    }

    fn replace(&self, fill: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
        let (folder, (temporary, file)) = (&self.folder, self.create_temporary()?);
        fill(file)
            .and_then(|()| Ok(renameat(folder, &*temporary, folder, &*self.name)?))
            .inspect_err(|_| _ = unlinkat(folder, &*temporary, UnlinkatFlags::NoRemoveDir))
    }

    fn open_at(&self, name: &OsStr, flags: OFlag) -> nix::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        openat(&self.folder, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
    }
}

/// The file `old` without the lines in `ours`, and with `rules`; and the lines that this adds.
///
/// Other lines stay as they are. New ones go before a rule for `any`, which would hide them.
fn merge(old: &[u8], ours: &HashSet<String>, rules: &[Pattern]) -> (Vec<u8>, HashSet<String>) {
    let is_ours = |line: &[u8]| str::from_utf8(line).is_ok_and(|line| ours.contains(line));
    let lines = old.split_inclusive(|byte| b"\r\n".contains(byte));
    let (mut new, mut present, mut end) = (Vec::new(), HashSet::new(), None);
    let ending = if old.windows(2).any(|pair| pair == b"\r\n") {
        "\r\n"
    } else {
        "\n"
    };
    let mut follows_ours = false;
    for line in lines {
        let is_rest_of_ours = follows_ours && line == b"\n";
        follows_ours = is_ours(line.trim_ascii_end()) && line.ends_with(b"\r");
        if is_rest_of_ours || is_ours(line.trim_ascii_end()) {
            continue;
        }
        match parse(line) {
            Some(rule) if rule.pattern == Pattern::ANY => _ = end.get_or_insert(new.len()),
            Some(rule) if end.is_none() => _ = present.insert(rule.to_string()),
            _ => {}
        }
        new.extend(line);
    }
    let mut added: Vec<_> = rules
        .iter()
        .map(|rule| format!("{} {rule}", Action::Allow))
        .collect();
    added.retain(|line| !present.contains(line));
    // `--rules` refuses a file without any.
    if added.is_empty() && present.is_empty() && end.is_none() {
        added.push(format!("{} {}", Action::Deny, Pattern::ANY));
    }
    if end.is_none() && !added.is_empty() && new.last().is_some_and(|byte| !b"\r\n".contains(byte))
    {
        new.extend(ending.bytes());
    }
    let end = end.unwrap_or(new.len());
    new.splice(
        end..end,
        added
            .iter()
            .flat_map(|line| line.bytes().chain(ending.bytes())),
    );
    (new, added.into_iter().collect())
}

fn parse(line: &[u8]) -> Option<Rule> {
    let mut policy = Policy::default();
    policy.push_lines(line).ok()?;
    policy.rule(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The file after each list of rules in turn.
    fn merged(old: &str, updates: &[&[&str]]) -> String {
        let mut state = (old.as_bytes().to_vec(), HashSet::new());
        for rules in updates {
            let rules: Vec<_> = rules.iter().map(|rule| rule.parse().unwrap()).collect();
            state = merge(&state.0, &state.1, &rules);
        }
        String::from_utf8(state.0).unwrap()
    }

    #[test]
    fn the_users_lines_stay_and_none_is_repeated() {
        let rules: &[&str] = &["tcp:a.example:443", "tcp:b.example:443"];
        for (old, new) in [
            (
                "# mine\n\nALLOW\tTCP:A.example:443 # why",
                "# mine\n\nALLOW\tTCP:A.example:443 # why\nallow tcp:b.example:443\n",
            ),
            (
                "allow tcp:a.example:443\r\nDeny Any\r\n",
                "allow tcp:a.example:443\r\nallow tcp:b.example:443\r\nDeny Any\r\n",
            ),
        ] {
            assert_eq!(merged(old, &[rules]), new);
            assert_eq!(merged(old, &[rules, rules]), new);
        }
    }

    #[test]
    fn later_rules_replace_our_earlier_ones() {
        assert_eq!(merged("", &[&[]]), "deny any\n");
        let updates: [&[&str]; 3] = [&[], &["dns:a.example"], &["tcp:a.example:443"]];
        assert_eq!(merged("", &updates), "allow tcp:a.example:443\n");
    }
}
