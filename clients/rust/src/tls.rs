//! Which certificates a client trusts.

use std::sync::Arc;

use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier, pki_types::CertificateDer};

pub fn builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with nothing but a C compiler")]
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    builder.with_safe_default_protocol_versions().expect("ring supports the default versions")
}

pub fn trusting(certificates: Vec<CertificateDer<'_>>) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    builder().with_root_certificates(roots).with_no_client_auth()
}

pub fn trusting_the_system() -> ClientConfig {
    trusting(rustls_native_certs::load_native_certs().certs)
}
