//! The components that users have uploaded. None is ever dropped, since any past swap can be made active again.

use bucketline_core::{Component, PolicyInfo, Refusal};

use crate::builtin;
use crate::guest_log::printable;
use crate::limits::{NAME_BYTES, UPLOADED_BYTES, UPLOADS};
use crate::spelling::did_you_mean;

/// Oldest first.
#[derive(Default)]
pub struct Uploads(Vec<(Component, PolicyInfo)>);

impl Uploads {
    /// Fails unless `component` may be added.
    pub fn admit(&self, component: &Component) -> Result<(), Refusal> {
        let name = &component.name;
        check_name(name)?;
        let others = self.0.iter().filter(|(other, _)| !is_same(other, component));
        let (count, bytes) = others.fold((1, component.bytes.len()), |sum, (_, info)| (sum.0 + 1, sum.1 + info.bytes));
        if count > UPLOADS || bytes > UPLOADED_BYTES {
            return Err(Refusal::TooLarge(format!(
                "the policy `{name}` does not fit in the library, which keeps {UPLOADS} uploads or {} MiB, counting \
                 those that were replaced; use one that is there, or restart the job to empty it",
                UPLOADED_BYTES >> 20
            )));
        }
        Ok(())
    }

    /// Makes `component` the latest under its name.
    pub fn add(&mut self, component: Component, info: PolicyInfo) -> Result<(), Refusal> {
        self.admit(&component)?;
        self.0.retain(|(other, _)| !is_same(other, &component));
        self.0.push((component, info));
        Ok(())
    }

    /// The latest under each name, ordered by name.
    pub fn latest(&self) -> Vec<PolicyInfo> {
        let mut latest: Vec<&PolicyInfo> = self.0.iter().rev().map(|(_, info)| info).collect();
        latest.sort_by_key(|info| &info.name);
        latest.dedup_by_key(|info| &info.name);
        latest.into_iter().cloned().collect()
    }

    /// The built-in policy or the upload called `name`: the latest, or else the one with `sha256`.
    pub fn find(&self, name: &str, sha256: Option<&str>) -> Result<Component, Refusal> {
        let uploaded = self.0.iter().rev().map(|(component, _)| component).filter(|found| found.name == name);
        let mut versions = builtin::find(name).into_iter().chain(uploaded.cloned()).peekable();
        let latest = versions.peek().ok_or_else(|| self.unknown(name))?.sha256.clone();
        let wanted = sha256.unwrap_or(&latest);
        versions.find(|version| version.sha256 == wanted).ok_or_else(|| {
            Refusal::Unknown(format!(
                "the policy `{name}` has no version with the SHA-256 {}; upload that one, or leave the hash out to get \
                 the latest, {latest}",
                printable(wanted)
            ))
        })
    }

    fn unknown(&self, name: &str) -> Refusal {
        let name = printable(&name.chars().take(2 * NAME_BYTES).collect::<String>());
        let builtins: Vec<&str> = builtin::names().collect();
        let known = builtins.iter().copied().chain(self.0.iter().map(|(_, info)| info.name.as_str()));
        Refusal::Unknown(format!(
            "there is no policy `{name}`{}; the built-in ones are {}, and any other must be uploaded first, or be \
             given as a .wasm file",
            did_you_mean(&name, known, '`'),
            builtins.join(", ")
        ))
    }
}

fn is_same(one: &Component, other: &Component) -> bool {
    one.name == other.name && one.sha256 == other.sha256
}

fn check_name(name: &str) -> Result<(), Refusal> {
    let is_plain = name.len() <= NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    if !is_plain {
        return Err(Refusal::Invalid(format!(
            "`{}` cannot name a policy; use 1 to {NAME_BYTES} ASCII letters, digits, `-`, `_` and `.`, starting with \
             a letter or a digit",
            printable(name)
        )));
    }
    if builtin::names().any(|builtin| builtin == name) {
        return Err(Refusal::Conflict(format!(
            "the policy `{name}` is built in and cannot be replaced; upload yours under another name"
        )));
    }
    Ok(())
}
