//! Bearer tokens and protected ids, shared by the whole mesh. Only a token's hash is stored.

use std::{
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use foldhash::{HashMap, HashSet};
use reach_schemas::{AgentId, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use tokio::{sync::broadcast, time::timeout};

use super::Principal;
use crate::{
    bus::{Bus, BusError, Change, Entry, Mirror, Replica, ServerTime, Store, StoreName, key_token},
    digest::digest,
    host::files,
    secret::Secret,
    stored,
};

const TOKEN_PREFIX: &str = "reach_";

/// Short, since a token is checked before the timeout of its call is known.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

const SALT_KEY: &str = "salt";

#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub holder: Principal,
    /// Seconds since 1970, for people to read.
    pub created: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<ServerTime>,
    /// The joined machine that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Protection {
    agent: AgentId,
}

#[derive(Default)]
struct Keyring {
    grants: HashMap<u128, Grant>,
    /// Ids in their form as part of a key.
    protected: HashSet<String>,
    salt: Option<u128>,
}

impl Replica for Keyring {
    fn apply(&mut self, entry: &Entry) {
        if let Some(hash) = entry.key().strip_prefix("token.").and_then(|hex| u128::from_str_radix(hex, 16).ok()) {
            match stored::decode(&entry.value) {
                Some(grant) => self.grants.insert(hash, grant),
                None => self.grants.remove(&hash),
            };
        } else if let Some(token) = entry.key().strip_prefix("id.") {
            // Any value protects, even one that this release cannot read.
            match entry.value[..] {
                [] => self.protected.remove(token),
                _ => self.protected.insert(token.into()),
            };
        } else if entry.key() == SALT_KEY {
            self.salt = Some(digest(&[&entry.value]));
        }
    }
}

pub struct Tokens {
    keyring: Arc<Mirror<Keyring>>,
    /// The hash of a token that makes its holder operator at this sidecar only.
    local_operator: Option<u128>,
}

fn hash(token: &str) -> u128 {
    digest(&[token.as_bytes()])
}

fn token_key(hash: u128) -> String {
    format!("token.{hash:032x}")
}

fn protection_key(id: &AgentId) -> String {
    format!("id.{}", key_token(id.as_str()))
}

/// A public name for a token, by which it can be revoked.
fn token_id(hash: u128) -> String {
    format!("{:012x}", hash >> 80)
}

impl Tokens {
    pub async fn open(bus: &Bus, local_operator: Option<&Secret>) -> Result<Self, BusError> {
        let keyring = Mirror::start(Store::new(bus, StoreName::Access)).await?;
        Ok(Self { keyring, local_operator: local_operator.map(|token| hash(token.expose())) })
    }

    pub fn is_current(&self) -> bool {
        self.keyring.is_current()
    }

    pub fn changes(&self) -> broadcast::Receiver<Change> {
        self.keyring.changes()
    }

    fn bus(&self) -> &Bus {
        self.keyring.store().bus()
    }

    pub async fn catch_up(&self) -> Result<(), BusError> {
        self.keyring.catch_up().await
    }

    pub async fn verify(&self, token: &str) -> Result<Principal> {
        let hash = hash(token);
        if Some(hash) == self.local_operator {
            return Ok(Principal::Operator);
        }
        let holder_of = |grant: &Grant| match self.has_expired(grant) {
            true => Err(ErrorCode::BadToken.because("The token has expired. `reach token ID` prints a new one.")),
            false => Ok(grant.holder.clone()),
        };
        let holder = || self.keyring.read().grants.get(&hash).map(holder_of);
        if let Some(holder) = holder() {
            return holder;
        }
        // It may have been made a moment ago.
        if token.starts_with(TOKEN_PREFIX) {
            Box::pin(timeout(LOOKUP_TIMEOUT, self.catch_up())).await.map_err(|_| BusError::NoAnswer)??;
        }
        let unknown =
            "The token is unknown to this mesh, has expired or was revoked. `reach token ID` prints a new one.";
        holder().unwrap_or_else(|| Err(ErrorCode::BadToken.because(unknown)))
    }

    fn has_expired(&self, grant: &Grant) -> bool {
        grant.expires.is_some_and(|expires| expires <= self.bus().now())
    }

    /// Missing only for a moment after the broker has lost its data.
    pub fn known_salt(&self) -> Option<u128> {
        self.keyring.read().salt
    }

    /// A secret that all sidecars of the mesh share, so that ids made from it cannot be guessed.
    pub async fn salt(&self) -> Result<u128, BusError> {
        if self.known_salt().is_none() {
            let fresh = stored::encode(&serde_json::json!({"salt": Secret::generate("")}));
            match Box::pin(self.keyring.store().replace(SALT_KEY, 0, fresh)).await {
                Ok(_) | Err(BusError::Conflict) => Box::pin(self.catch_up()).await?,
                Err(error) => return Err(error),
            }
        }
        self.known_salt().ok_or(BusError::Missing)
    }

    pub fn is_protected(&self, id: &AgentId) -> bool {
        self.keyring.read().protected.contains(&key_token(id.as_str()))
    }

    /// Checks that `principal` may speak as, register, renew or remove `id`.
    pub fn authorize(&self, principal: &Principal, id: &AgentId) -> Result<()> {
        principal.may_act_as(id, *principal == Principal::Unverified && self.is_protected(id))
    }

    /// From now on only its own tokens and operators can act as `id`.
    pub async fn protect(&self, id: &AgentId) -> Result<(), BusError> {
        if self.is_protected(id) && self.is_current() {
            return Ok(());
        }
        let protection = stored::encode(&Protection { agent: id.clone() });
        self.keyring.reach(self.keyring.store().put(&protection_key(id), protection).await?).await
    }

    /// Opens `id` to anyone again, unless it has a token.
    pub async fn release(&self, id: &AgentId) -> Result<(), BusError> {
        let holder = Principal::Agent(id.clone());
        if !self.is_protected(id) || self.keyring.read().grants.values().any(|grant| grant.holder == holder) {
            return Ok(());
        }
        self.keyring.reach(self.keyring.store().delete(&protection_key(id)).await?).await
    }

    pub async fn issue(&self, holder: Principal, lifetime: Option<Duration>) -> Result<Secret, BusError> {
        if let Principal::Agent(id) = &holder {
            self.protect(id).await?;
        }
        let token = Secret::generate(TOKEN_PREFIX);
        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let expires = lifetime.map(|lifetime| self.bus().now() + lifetime);
        let grant = Grant { holder, created, expires, made_by: self.bus().machine().map(String::from) };
        self.keyring.store().put(&token_key(hash(token.expose())), stored::encode(&grant)).await?;
        Ok(token)
    }

    /// An agent of such a name would share what belongs to those callers.
    pub fn check_name(id: &AgentId) -> anyhow::Result<()> {
        anyhow::ensure!(
            !["operator", "anonymous"].contains(&id.as_str()),
            "\"{id}\" is what callers without an id are shown as. Choose another; an operator's token takes --operator"
        );
        Ok(())
    }

    /// The agent's token from `folder`, and whether it is new. One is put there if that is missing or no longer valid.
    pub async fn kept_in(&self, folder: &Path, agent: &AgentId) -> anyhow::Result<(Secret, bool)> {
        Self::check_name(agent)?;
        let (path, holder) = (folder.join(format!("{agent}.token")), Principal::Agent(agent.clone()));
        let kept = fs::read_to_string(&path).unwrap_or_default();
        match self.verify(kept.trim()).await {
            Ok(found) if found == holder => return Ok((kept.trim().into(), false)),
            Err(outage) if outage.code != ErrorCode::BadToken => return Err(outage.into()),
            _ => {}
        }
        let token = self.issue(holder, None).await?;
        files::create_private_folder(folder)?;
        files::write_private(&path, token.expose().as_bytes())?;
        Ok((token, true))
    }

    /// Each token's id and grant, oldest first.
    pub fn list(&self) -> Vec<(String, Grant)> {
        let mut all: Vec<_> =
            self.keyring.read().grants.iter().map(|(hash, grant)| (token_id(*hash), grant.clone())).collect();
        all.sort_by(|a, b| (a.1.created, &a.0).cmp(&(b.1.created, &b.0)));
        all
    }

    /// Revokes the tokens that `which` names: a token, a token's id, or an agent. Returns their holders.
    pub async fn revoke(&self, which: &str) -> Result<Vec<Principal>, BusError> {
        self.remove(|found, grant| {
            found == hash(which)
                || token_id(found) == which
                || matches!(&grant.holder, Principal::Agent(id) if id.as_str() == which)
        })
        .await
    }

    /// Revokes the tokens that a joined machine has made, or without a name those of all such machines.
    pub async fn revoke_made_by(&self, machine: Option<&str>) -> Result<Vec<Principal>, BusError> {
        self.remove(|_, grant| grant.made_by.as_ref().is_some_and(|maker| machine.is_none_or(|name| name == maker)))
            .await
    }

    pub async fn remove_expired(&self) -> Result<(), BusError> {
        self.remove(|_, grant| self.has_expired(grant)).await.map(drop)
    }

    async fn remove(&self, is_meant: impl Fn(u128, &Grant) -> bool) -> Result<Vec<Principal>, BusError> {
        let doomed: Vec<_> = {
            let keyring = self.keyring.read();
            let meant = keyring.grants.iter().filter(|(hash, grant)| is_meant(**hash, grant));
            meant.map(|(hash, grant)| (token_key(*hash), grant.holder.clone())).collect()
        };
        for (key, _) in &doomed {
            self.keyring.store().delete(key).await?;
        }
        Ok(doomed.into_iter().map(|(_, holder)| holder).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_entries_open() {
        assert_eq!(token_key(hash("reach_sample")), "token.9942aa5f979b97b4b0a10259a58f2a64");
        let grant: Grant = stored::decode(br#"{"v":1,"holder":{"agent":"a.b"},"created":1798896000}"#).unwrap();
        assert_eq!(grant.holder, Principal::Agent("a.b".parse().unwrap()));
        let grant: Grant = stored::decode(br#"{"v":1,"holder":"operator","created":1798896000}"#).unwrap();
        assert_eq!(grant.holder, Principal::Operator);
        let Protection { agent } = stored::decode(br#"{"v":1,"agent":"a.b"}"#).unwrap();
        assert_eq!(protection_key(&agent), "id.a=b");
    }
}
