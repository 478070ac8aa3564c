//! Where the broker is, how to log in to it, and staying connected.

use std::{
    ffi::OsString,
    fs, io,
    path::{self, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use async_nats::{ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use reach_schemas::MeshName;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};
use tokio_rustls::rustls::{
    self, CertificateError, RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use super::{Bus, Clock, Connection, Invitation, Link, ServerVersion, StorageLimits, invitation::Pin};
use crate::{host::files, retry, secret::Secret};

/// A NATS server or cluster, with credentials.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "NATS")]
pub struct Broker {
    /// Servers to use, as nats://[USER:PASSWORD@|TOKEN@]HOST[:PORT] or tls://…, comma-separated
    #[arg(long = "nats", env = "REACH_NATS", value_name = "URL[,URL]", hide_env_values = true)]
    pub urls: Option<Secret>,
    /// In place of --nats: what `reach invite` prints on the machine that runs the mesh
    #[arg(long, env = "REACH_JOIN", value_name = "STRING", conflicts_with = "urls", hide_env_values = true)]
    pub join: Option<Secret>,
    /// User name
    #[arg(long = "nats-user", env = "REACH_NATS_USER", requires = "urls")]
    pub user: Option<String>,
    /// That user's password
    #[arg(long = "nats-password", env = "REACH_NATS_PASSWORD", requires = "user", hide_env_values = true)]
    pub password: Option<Secret>,
    /// A file that holds that password
    #[arg(
        long = "nats-password-file",
        env = "REACH_NATS_PASSWORD_FILE",
        value_name = "FILE",
        requires = "user",
        conflicts_with = "password"
    )]
    pub password_file: Option<PathBuf>,
    /// The server's token
    #[arg(
        long = "nats-token",
        env = "REACH_NATS_TOKEN",
        value_name = "TOKEN",
        requires = "urls",
        hide_env_values = true
    )]
    pub nats_token: Option<Secret>,
    /// An NKey seed, or a file that holds one
    #[arg(
        long = "nats-nkey",
        env = "REACH_NATS_NKEY",
        value_name = "SEED_OR_FILE",
        requires = "urls",
        hide_env_values = true
    )]
    pub nkey: Option<Secret>,
    /// A .creds file
    #[arg(long = "nats-creds", env = "REACH_NATS_CREDS", value_name = "FILE", requires = "urls")]
    pub creds: Option<PathBuf>,
    /// Require TLS, and trust this CA's certificate
    #[arg(long = "nats-ca", env = "REACH_NATS_CA", value_name = "FILE", requires = "urls")]
    pub ca: Option<PathBuf>,
    /// A client certificate for mutual TLS
    #[arg(long = "nats-cert", env = "REACH_NATS_CERT", value_name = "FILE", requires_all = ["urls", "key"])]
    pub cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long = "nats-key", env = "REACH_NATS_KEY", value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// Copies of everything stored [default: 3, or one for each server if there are fewer]
    #[arg(long, env = "REACH_REPLICAS", value_name = "N", requires = "urls", value_parser = clap::value_parser!(u8).range(1..=5))]
    pub replicas: Option<u8>,
    /// The JetStream domain that keeps the mesh's streams [default: that of the server connected to]
    #[arg(long = "nats-domain", env = "REACH_NATS_DOMAIN", value_name = "NAME", requires = "urls", value_parser = domain_name)]
    pub domain: Option<String>,
    /// The managed server's folder.
    #[arg(skip)]
    pub disk: Option<PathBuf>,
}

fn domain_name(text: &str) -> Result<String, &'static str> {
    let is_token = !text.is_empty() && !text.contains(|letter: char| letter.is_whitespace() || ".*>".contains(letter));
    is_token.then(|| text.into()).ok_or("a domain has no spaces, dots or wildcards")
}

/// The user part of a URL: a user and password, or a token alone.
type UrlLogin = (String, Option<String>);

impl Broker {
    pub fn is_given(&self) -> bool {
        self.urls.is_some() || self.join.is_some()
    }

    /// The same settings, usable from any working folder.
    pub fn with_absolute_paths(mut self) -> io::Result<Self> {
        for file in
            [&mut self.password_file, &mut self.creds, &mut self.ca, &mut self.cert, &mut self.key, &mut self.disk]
                .into_iter()
                .flatten()
        {
            *file = path::absolute(&file)?;
        }
        if let Some(seed_file) = self.nkey.as_ref().and_then(|nkey| fs::canonicalize(nkey.expose()).ok()) {
            self.nkey = Some(seed_file.to_string_lossy().as_ref().into());
        }
        Ok(self)
    }

    /// The files that would let their reader log in.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        let seed_file = self.nkey.as_ref().map(|nkey| PathBuf::from(nkey.expose())).filter(|file| file.is_file());
        [&self.password_file, &self.creds, &self.key, &self.disk, &seed_file].into_iter().flatten().cloned().collect()
    }

    /// This process's variables without the credentials. Whoever holds those is an operator, and a child must not be.
    pub fn environment_for_children(&self) -> impl Iterator<Item = (OsString, OsString)> + use<> {
        let secrets = self.secrets();
        std::env::vars_os().filter(move |(name, value)| {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            // A very short password would match by chance, and take PATH with it.
            let holds = |secret: &String| {
                if secret.len() < 8 { value == *secret && name.contains("NATS") } else { value.contains(secret) }
            };
            !(name.starts_with("REACH_NATS")
                || name.starts_with("REACH_TOKEN")
                || name == "REACH_JOIN"
                || name == "REACH_AS_OPERATOR"
                || name == "REACH_MCP_OPERATOR"
                || secrets.iter().any(holds))
        })
    }

    /// Every text that would let its holder log in.
    fn secrets(&self) -> Vec<String> {
        let flags = [&self.join, &self.password, &self.nats_token, &self.nkey].into_iter().flatten();
        let in_url = self.servers().ok().and_then(|(_, login)| login).map(|(user, password)| password.unwrap_or(user));
        let encoded_url = self.urls.iter().filter(|urls| urls.expose().contains('@'));
        flags.chain(encoded_url).map(|secret| secret.expose().to_owned()).chain(in_url).collect()
    }

    /// The addresses without their credentials, which then cannot reach a log or a message.
    fn servers(&self) -> anyhow::Result<(Vec<ServerAddr>, Option<UrlLogin>)> {
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let (mut servers, mut login) = (Vec::new(), None);
        for written in self.urls.iter().flat_map(|urls| urls.expose().split(',')) {
            let bad_url =
                || anyhow!("--nats takes URLs such as nats://127.0.0.1:4222; percent-encode a password in one");
            let mut url = written.trim().parse::<ServerAddr>().map_err(|_| bad_url())?.into_inner();
            if url.path().len() > 1 || url.query().is_some() || url.fragment().is_some() {
                return Err(bad_url());
            }
            if !url.username().is_empty() {
                login = Some((decoded(url.username()), url.password().map(decoded)));
            }
            url.set_password(None).and(url.set_username("")).map_err(|()| bad_url())?;
            servers.push(ServerAddr::from_url(url)?);
        }
        Ok((servers, login))
    }

    async fn log_in(&self, from_url: Option<UrlLogin>) -> anyhow::Result<ConnectOptions> {
        let mut options = match from_url {
            Some((user, Some(password))) => ConnectOptions::with_user_and_password(user, password),
            Some((token, None)) => ConnectOptions::with_token(token),
            None => ConnectOptions::new(),
        };
        if let Some(user) = &self.user {
            let in_file = self.password_file.as_deref().map(files::read_text).transpose()?;
            let password = in_file.as_deref().map(str::trim).or(self.password.as_ref().map(Secret::expose));
            options = options.user_and_password(user.clone(), password.unwrap_or_default().into());
        }
        if let Some(token) = &self.nats_token {
            options = options.token(token.expose().into());
        }
        if let Some(nkey) = &self.nkey {
            let seed = fs::read_to_string(nkey.expose()).unwrap_or_else(|_| nkey.expose().into());
            if !seed.trim().starts_with("SU") {
                bail!("--nats-nkey is neither a user's NKey seed (SU…) nor a readable file that holds one");
            }
            options = options.nkey(seed.trim().into());
        }
        for file in [&self.ca, &self.cert, &self.key].into_iter().flatten() {
            fs::File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        if let Some(file) = &self.creds {
            options =
                options.credentials_file(file).await.with_context(|| format!("cannot read {}", file.display()))?;
        }
        if let Some(ca) = &self.ca {
            options = options.add_root_certificates(ca.clone()).require_tls(true);
        }
        if let (Some(cert), Some(key)) = (&self.cert, &self.key) {
            ensure!(!has_expired(cert), "the certificate in {} has expired: renew it", cert.display());
            options = options.add_client_certificate(cert.clone(), key.clone()).require_tls(true);
        }
        Ok(options)
    }

    /// Connects once. After that the connection is restored for as long as the process lives.
    pub async fn connect(&self, mesh: MeshName) -> anyhow::Result<Bus> {
        self.connect_with(mesh, StorageLimits::default()).await
    }

    pub async fn connect_with(&self, mesh: MeshName, storage: StorageLimits) -> anyhow::Result<Bus> {
        let (mut pin, (mut servers, login)) = (None, self.servers()?);
        let mut options = self.log_in(login).await?;
        let mut machine = None;
        if let Some(Invitation { user, server: invitation }) = self.join.as_ref().map(Invitation::parse).transpose()? {
            machine = self.disk.is_none().then(|| user.clone());
            if let Some(other) = invitation.mesh.filter(|invited| *invited != mesh) {
                bail!("the join string is for the mesh \"{other}\": add --mesh {other}");
            }
            servers = invitation
                .addresses
                .iter()
                .map(|address| format!("tls://{address}").parse())
                .collect::<Result<_, _>>()?;
            let (verifier, tls) = Pin::new(invitation.pin);
            options = options.user_and_password(user, invitation.password.expose().into()).retain_servers_order();
            (options, pin) = (options.tls_client_config(tls).require_tls(true), Some(verifier));
        }
        // With the defaults, a dead server would go unnoticed for three minutes. Where there is another, go there soon.
        let ping_interval = Duration::from_secs(if servers.len() > 1 && pin.is_none() { 2 } else { 10 });
        let addresses: Vec<_> = servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect();
        let (link_changes, link) = watch::channel(Link { connected: true, since: Instant::now(), reconnects: 0 });
        let (last_refusal, watched_pin) = (Mutex::default(), pin.clone());
        let options = options
            .name("agent-reach")
            .connection_timeout(Duration::from_secs(3))
            .ping_interval(ping_interval)
            .reconnect_delay_callback(|attempt| {
                retry::delay(attempt.saturating_sub(1) as u32, Duration::from_millis(250))
            })
            .event_callback(move |event| {
                follow(&link_changes, &last_refusal, watched_pin.as_deref(), event);
                std::future::ready(())
            });
        let addresses = addresses.join(", ");
        let client =
            options.connect(servers).await.map_err(|error| self.explain(&error, &addresses, pin.as_deref()))?;
        if let Some(Err(too_old)) = ServerVersion::parse(&client.server_info().version).map(ServerVersion::check) {
            bail!(
                "cannot use NATS at {addresses}: {too_old}. Upgrade that server, which keeps its data, and give it \
                 `sync_interval: always`. Or leave out --nats to have `reach up` run one"
            );
        }
        Ok(Bus(Arc::new(Connection {
            client,
            mesh,
            link,
            clock: Clock::default(),
            domain: self.domain.clone(),
            storage,
            sizing: Default::default(),
            replicas: self.replicas.map(usize::from),
            disk: self.disk.clone(),
            machine,
        })))
    }

    fn explain(&self, error: &async_nats::ConnectError, addresses: &str, pin: Option<&Pin>) -> anyhow::Error {
        let is_refused = error.kind() == ConnectErrorKind::AuthorizationViolation;
        if pin.is_some_and(Pin::saw_another) && !is_refused {
            return anyhow!(
                "the server at {addresses} shows another certificate than the join string names, so it was sent no \
                 credentials. Get a new string with `reach invite`"
            );
        }
        let cause = error.to_string();
        let next_step = match error.kind() {
            _ if cause.to_lowercase().contains("expired") => "renew that certificate, or check this machine's clock",
            _ if is_refused && self.join.is_some() => {
                "the join string may have been revoked; get a new one with `reach invite`"
            }
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => "check the credentials",
            _ if cause.contains("Certificate") && self.cert.is_some() => "check --nats-ca and --nats-cert",
            ConnectErrorKind::Tls => "check the certificates and --nats-ca",
            _ => "check the address, and that the server is running",
        };
        anyhow!("cannot connect to NATS at {addresses}: {cause}; {next_step}")
    }
}

/// A server would refuse it without saying why.
fn has_expired(file: &path::Path) -> bool {
    let Ok(certificate) = CertificateDer::from_pem_file(file) else { return false };
    // Its dates are checked before its issuer, so no root is needed.
    let verdict = ParsedCertificate::try_from(&certificate).and_then(|parsed| {
        verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], UnixTime::now(), &[])
    });
    matches!(verdict, Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { .. })))
}

fn follow(link: &watch::Sender<Link>, last_refusal: &Mutex<String>, pin: Option<&Pin>, event: Event) {
    let Link { connected, reconnects, .. } = *link.borrow();
    match event {
        Event::Connected if !connected => {
            tracing::info!("reconnected to NATS");
            last_refusal.lock().clear();
            link.send_replace(Link { connected: true, since: Instant::now(), reconnects: reconnects + 1 });
        }
        Event::Disconnected if connected => {
            tracing::warn!("lost the connection to NATS; reconnecting");
            link.send_replace(Link { connected: false, since: Instant::now(), reconnects });
        }
        // Each cause once: the attempts go on for as long as the process lives.
        Event::ClientError(error) if !connected => {
            // The client reports a pin's refusal only as an I/O error.
            let is_another = pin.is_some_and(Pin::saw_another);
            let cause = if is_another { "the server has another certificate".into() } else { error.to_string() };
            if ["uthoriz", "ertificate"].iter().any(|word| cause.contains(word))
                && std::mem::replace(&mut *last_refusal.lock(), cause.clone()) != cause
            {
                tracing::warn!("cannot reconnect to NATS: {cause}. Its credentials or certificate may have changed");
            }
        }
        Event::ServerError(error) => tracing::warn!(%error, "NATS reported an error"),
        Event::SlowConsumer(_) => tracing::warn!("messages arrive faster than they are handled; some were dropped"),
        other => tracing::debug!(event = %other, "NATS connection"),
    }
}
