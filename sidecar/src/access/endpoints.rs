//! Where a sidecar may send requests on a registrant's word.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use ipnet::IpNet;
use reach_schemas::{Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use url::{Host, Url};

/// How a manifest got to its sidecar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Provenance {
    /// From the sidecar's own command line.
    File,
    Loopback,
    Network,
}

/// A value of `--allow-endpoint`.
#[derive(Clone, Debug)]
pub enum AllowedEndpoint {
    Name(String),
    Addresses(IpNet),
}

impl FromStr for AllowedEndpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(addresses) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Addresses(addresses));
        }
        match Host::parse(text) {
            Ok(Host::Domain(name)) if !name.contains('*') => Ok(Self::Name(name)),
            _ => Err("give a host name, an address or a range such as 10.0.0.0/8, without scheme or port"),
        }
    }
}

#[derive(Default)]
pub struct EndpointPolicy(pub Vec<AllowedEndpoint>);

impl EndpointPolicy {
    /// The addresses of `url` that may be dialled. Asked at each connection, since a name can change its address.
    pub async fn addresses(&self, url: &Url, from: Provenance) -> Result<io::Result<Vec<IpAddr>>> {
        let trusted = from == Provenance::File
            || self
                .0
                .iter()
                .any(|allowed| matches!(allowed, AllowedEndpoint::Name(name) if url.domain() == Some(name)));
        let has_ranges = self.0.iter().any(|allowed| matches!(allowed, AllowedEndpoint::Addresses(_)));
        let mut addresses = match url.host() {
            Some(Host::Ipv4(address)) => vec![address.into()],
            Some(Host::Ipv6(address)) => vec![address.to_canonical()],
            Some(Host::Domain("localhost")) => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            Some(Host::Domain(name)) if trusted || has_ranges => match tokio::net::lookup_host((name, 0)).await {
                Ok(found) => found.map(|address| address.ip().to_canonical()).collect(),
                Err(error) => return Ok(Err(error)),
            },
            _ => Vec::new(),
        };
        addresses.retain(|address| trusted || self.allows(*address, from));
        if addresses.is_empty() { Err(Self::refusal(url)) } else { Ok(Ok(addresses)) }
    }

    fn allows(&self, address: IpAddr, from: Provenance) -> bool {
        (address.is_loopback() && from == Provenance::Loopback)
            || self
                .0
                .iter()
                .any(|allowed| matches!(allowed, AllowedEndpoint::Addresses(range) if range.contains(&address)))
    }

    fn refusal(url: &Url) -> Error {
        let host = url.host_str().unwrap_or_default();
        ErrorCode::EndpointNotAllowed.because(format!(
            "The host {host} is not allowed: an endpoint must be loopback and be registered from loopback. \
             Use 127.0.0.1, or start the sidecar with --allow-endpoint {host}."
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn allowed(policy: &[&str], url: &str, from: Provenance) -> bool {
        let policy = EndpointPolicy(policy.iter().map(|entry| entry.parse().unwrap()).collect());
        policy.addresses(&url.parse().unwrap(), from).await.is_ok()
    }

    #[tokio::test]
    async fn only_loopback_from_loopback_unless_listed() {
        use Provenance::*;
        for url in ["http://127.0.0.1:1", "http://localhost", "http://[::1]", "http://[::ffff:127.0.0.1]"] {
            assert!(allowed(&[], url, Loopback).await && !allowed(&[], url, Network).await, "{url}");
        }
        for url in ["http://192.0.2.1", "http://0.0.0.0", "http://localhost.example", "http://127.0.0.1@192.0.2.1"] {
            assert!(!allowed(&[], url, Loopback).await, "{url}");
        }
        assert!(allowed(&["192.0.2.0/24"], "http://192.0.2.1", Network).await);
        assert!(!allowed(&["192.0.2.0/24"], "http://198.51.100.1", Network).await);
        assert!(allowed(&["localhost"], "http://localhost", Network).await);
        assert!(allowed(&[], "http://192.0.2.1", File).await);
    }
}
