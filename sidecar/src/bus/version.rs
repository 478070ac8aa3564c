//! The version of a nats-server.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServerVersion([u32; 3]);

impl ServerVersion {
    /// The first that can sync every write.
    const OLDEST: Self = Self([2, 10, 0]);

    /// From text such as `nats-server: v2.15.1`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        Some(Self([numbers.next()?, numbers.next()?, numbers.next()?]))
    }

    pub fn check(self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self >= Self::OLDEST,
            "nats-server {self} cannot sync every write, so a power cut would lose accepted work; 2.10 or newer is needed"
        );
        Ok(())
    }
}

impl fmt::Display for ServerVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}
