//! Serving the API over TLS.

use std::{path::Path, sync::Arc};

use anyhow::{Context, ensure};
use reach_schemas::ErrorCode;
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::TcpStream,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

use crate::{host::files, stored::to_json};

/// The first byte that a TLS client sends.
const HANDSHAKE: u8 = 22;

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl Tls {
    pub fn load(certificate_file: &Path, key_file: &Path) -> anyhow::Result<Self> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(files::read_text(certificate_file)?.as_bytes())
            .collect::<Result<_, _>>()
            .with_context(|| format!("--tls-cert: {} is damaged", certificate_file.display()))?;
        ensure!(!chain.is_empty(), "--tls-cert: {} holds no certificate in PEM form", certificate_file.display());
        let key = PrivateKeyDer::from_pem_slice(files::read_text(key_file)?.as_bytes()).with_context(|| {
            format!("--tls-key: {} holds no private key in PEM form without a passphrase", key_file.display())
        })?;
        let provider = reach_client::tls::builder().crypto_provider().clone();
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = builder.with_no_client_auth().with_single_cert(chain, key);
        let config = config.context("--tls-key is not the key of --tls-cert, or one of them is of an unknown kind")?;
        Ok(Self(Arc::new(config).into()))
    }

    /// A client that speaks plain HTTP is told to use https.
    pub(super) async fn accept(&self, mut socket: TcpStream) -> Option<TlsStream<TcpStream>> {
        let mut first = [0];
        socket.peek(&mut first).await.ok()?;
        if first == [HANDSHAKE] {
            let accepted = self.0.accept(socket).await;
            return accepted.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok();
        }
        let body = to_json(&ErrorCode::BadRequest.because("This port speaks TLS. Use an https:// URL."));
        let head = format!(
            "HTTP/1.1 400 Bad Request\r\nReach-Error: bad_request\r\nContent-Type: application/json\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        socket.write_all(&[head.as_bytes(), &body].concat()).await.ok()?;
        socket.shutdown().await.ok()?;
        // Closing with unread bytes would reset the connection, and the answer could be lost.
        copy(&mut socket, &mut sink()).await.ok().and(None)
    }
}
