//! Bearer tokens and protected ids, shared by the whole mesh. Only a token's hash is stored.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use foldhash::{HashMap, HashSet};
use reach_schemas::{AgentId, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Principal;
use crate::{
    bus::{Bus, BusError, Entry, Mirror, Replica, Store, StoreName, key_token},
    digest::digest,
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

    pub async fn catch_up(&self) -> Result<(), BusError> {
        self.keyring.catch_up().await
    }

    pub async fn verify(&self, token: &str) -> Result<Principal> {
        let hash = hash(token);
        if Some(hash) == self.local_operator {
            return Ok(Principal::Operator);
        }
        let holder = || self.keyring.read().grants.get(&hash).map(|grant| grant.holder.clone());
        if let Some(holder) = holder() {
            return Ok(holder);
        }
        // It may have been made a moment ago.
        if token.starts_with(TOKEN_PREFIX) {
            Box::pin(timeout(LOOKUP_TIMEOUT, self.catch_up())).await.map_err(|_| BusError::NoAnswer)??;
        }
        let unknown = "The token is unknown to this mesh, or was revoked. `reach token ID` prints a new one.";
        holder().ok_or_else(|| ErrorCode::BadToken.because(unknown))
    }

    /// A secret that all sidecars of the mesh share, so that ids made from it cannot be guessed.
    pub async fn salt(&self) -> Result<u128, BusError> {
        let salt = || self.keyring.read().salt;
        if salt().is_none() {
            let fresh = stored::encode(&serde_json::json!({"salt": Secret::generate("")}));
            match Box::pin(self.keyring.store().replace(SALT_KEY, 0, fresh)).await {
                Ok(_) | Err(BusError::Conflict) => Box::pin(self.catch_up()).await?,
                Err(error) => return Err(error),
            }
        }
        salt().ok_or(BusError::Missing)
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

    pub async fn issue(&self, holder: Principal) -> Result<Secret, BusError> {
        if let Principal::Agent(id) = &holder {
            self.protect(id).await?;
        }
        let token = Secret::generate(TOKEN_PREFIX);
        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.keyring.store().put(&token_key(hash(token.expose())), stored::encode(&Grant { holder, created })).await?;
        Ok(token)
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
        let named = |(found, grant): &(&u128, &Grant)| {
            **found == hash(which)
                || token_id(**found) == which
                || matches!(&grant.holder, Principal::Agent(id) if id.as_str() == which)
        };
        let doomed: Vec<_> = self
            .keyring
            .read()
            .grants
            .iter()
            .filter(named)
            .map(|(hash, grant)| (token_key(*hash), grant.holder.clone()))
            .collect();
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
