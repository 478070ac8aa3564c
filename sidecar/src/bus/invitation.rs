//! A join string: where a managed server is, a login for it, and the one certificate that it may show.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use reach_schemas::MeshName;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::login::OWNER;
use crate::{secret::Secret, stored};

/// The number is the format's version. The first has no user.
const PREFIX_1: &str = "reach-join-1-";
const PREFIX: &str = "reach-join-2-";

#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub user: String,
    pub server: Access,
}

#[derive(Serialize, Deserialize)]
pub struct Access {
    /// `HOST:PORT`, tried in this order.
    pub addresses: Vec<String>,
    pub password: Secret,
    /// The SHA-256 of the server's certificate.
    pub pin: [u8; 32],
    /// `None` when it is for any.
    pub mesh: Option<MeshName>,
}

pub fn pin_of(certificate: &CertificateDer<'_>) -> [u8; 32] {
    std::array::from_fn({
        let hash = digest(&SHA256, certificate);
        move |index| hash.as_ref()[index]
    })
}

impl Invitation {
    pub fn parse(text: &Secret) -> anyhow::Result<Self> {
        // A long line gets wrapped on its way through mail and chat.
        let text: String = text.expose().split_whitespace().collect();
        let packed = |prefix| BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(prefix)?).ok();
        let version_1 = || Some(Self { user: OWNER.into(), server: stored::unpack(&packed(PREFIX_1)?)? });
        packed(PREFIX)
            .and_then(|packed| stored::unpack(&packed))
            .or_else(version_1)
            .context("--join takes the whole of what `reach invite` prints; this is damaged or cut short")
    }

    pub fn to_text(&self) -> Secret {
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(stored::pack(self))).as_str().into()
    }

    /// Where other machines may find a server that listens on `address`.
    pub fn addresses_of(address: SocketAddr) -> anyhow::Result<Vec<String>> {
        if !address.ip().is_unspecified() {
            return Ok(vec![address.to_string()]);
        }
        let mut interfaces = if_addrs::get_if_addrs().context("cannot list this machine's addresses")?;
        interfaces.retain(|found| {
            !found.is_loopback() && !found.is_link_local() && (found.ip().is_ipv4() || address.is_ipv6())
        });
        // Those lead only to this machine's own containers.
        interfaces.sort_by_key(|found| {
            (["docker", "br-", "virbr"].iter().any(|name| found.name.starts_with(name)), found.ip().is_ipv6())
        });
        anyhow::ensure!(!interfaces.is_empty(), "this machine has no network address: give one with --address");
        Ok(interfaces.iter().map(|found| SocketAddr::new(found.ip(), address.port()).to_string()).collect())
    }
}

/// Trusts one certificate, under any name and at any date: a laptop's addresses change, and nobody renews it.
#[derive(Debug)]
pub struct Pin {
    pin: [u8; 32],
    algorithms: WebPkiSupportedAlgorithms,
    saw_another: AtomicBool,
}

impl Pin {
    pub fn new(pin: [u8; 32]) -> (Arc<Self>, ClientConfig) {
        let builder = reach_client::tls::builder();
        let algorithms = builder.crypto_provider().signature_verification_algorithms;
        let verifier = Arc::new(Self { pin, algorithms, saw_another: false.into() });
        (verifier.clone(), builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
    }

    pub fn saw_another(&self) -> bool {
        self.saw_another.load(Relaxed)
    }
}

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if pin_of(certificate) == self.pin {
            return Ok(ServerCertVerified::assertion());
        }
        self.saw_another.store(true, Relaxed);
        Err(CertificateError::ApplicationVerificationFailure.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
