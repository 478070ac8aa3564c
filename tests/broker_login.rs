//! Every way to log in to NATS.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use nkeys::KeyPair;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa};

use crate::support::*;

async fn logs_in(workspace: &Workspace, flags: &[&str], secret: &str) {
    let sidecar = workspace.up(&[&["--log-level", "debug"], flags].concat()).await;
    // Other commands borrow the login through the data folder.
    workspace.reach(&["token", "a"]).await.ok();
    assert!(!sidecar.process.log().contains(secret));
}

async fn refusal(workspace: &Workspace, flags: &[&str]) -> String {
    workspace.reach(&[&["up", "--listen", "127.0.0.1:0"], flags].concat()).await.failure()
}

#[tokio::test]
async fn a_password_or_token_works_as_a_flag_or_in_the_url_and_is_never_shown() {
    let workspace = Workspace::new();
    let nats = Nats::start("authorization { user: ann, password: \"p@ss/w0rd\" }").await;
    let at = |login: &str, nats: &Nats| format!("nats://{login}@127.0.0.1:{}", nats.port);
    logs_in(&workspace, &["--nats", &at("ann:p%40ss%2Fw0rd", &nats)], "w0rd").await;
    logs_in(&workspace, &["--nats", &nats.url(), "--nats-user", "ann", "--nats-password", "p@ss/w0rd"], "w0rd").await;
    let message = refusal(&workspace, &["--nats", &at("ann:wr0ng", &nats)]).await;
    assert!(message.contains("credentials") && !message.contains("wr0ng"), "{message}");

    let nats = Nats::start("authorization { token: t0ken }").await;
    logs_in(&workspace, &["--nats", &at("t0ken", &nats)], "t0ken").await;
    logs_in(
        &workspace,
        &["--nats", &format!("127.0.0.1:{},{}", free_port(), nats.url()), "--nats-token", "t0ken"],
        "t0ken",
    )
    .await;
}

#[tokio::test]
async fn an_nkey_works_from_a_file() {
    let (workspace, user) = (Workspace::new(), KeyPair::new_user());
    let nats = Nats::start(&format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key())).await;
    workspace.write("user.nk", user.seed().unwrap() + "\n");

    logs_in(&workspace, &["--nats", &nats.url(), "--nats-nkey", "user.nk"], &user.seed().unwrap()).await;
    assert_mentions(&refusal(&workspace, &["--nats", &nats.url(), "--nats-nkey", "absent.nk"]).await, "--nats-nkey");
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, claims: Value) -> String {
    let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
    let claims = json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": with(claims, json!({"version": 2}))});
    let signed = format!("{}.{}", encode(json!({"typ": "JWT", "alg": "ed25519-nkey"})), encode(claims));
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_creds_file_works() {
    let (operator, system, account, user) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account(), KeyPair::new_user());
    let unlimited = json!({"subs": -1, "data": -1, "payload": -1});
    let limits = with(
        unlimited.clone(),
        json!({"conn": -1, "disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1}),
    );
    let nats = Nats::start(&format!(
        "operator: {}\nsystem_account: {system_key}\nresolver: MEMORY\nresolver_preload {{ {system_key}: {}, {}: {} }}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        jwt(&operator, &system, json!({"type": "account"})),
        account.public_key(),
        jwt(&operator, &account, json!({"type": "account", "limits": limits})),
        system_key = system.public_key(),
    ))
    .await;
    let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
    let workspace = Workspace::new();
    let user_jwt = jwt(&account, &user, with(unlimited, json!({"type": "user"})));
    workspace.write("user.creds", block("NATS USER JWT", user_jwt) + &block("USER NKEY SEED", user.seed().unwrap()));

    logs_in(&workspace, &["--nats", &nats.url(), "--nats-creds", "user.creds"], &user.seed().unwrap()).await;
}

/// Writes `NAME-ca.pem`, and `NAME.pem` with `NAME.key` for 127.0.0.1, signed by it.
fn issue_certificate(workspace: &Workspace, name: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    workspace.write(&format!("{name}-ca.pem"), authority.pem());
    workspace.write(&format!("{name}.pem"), certificate.pem());
    workspace.write(&format!("{name}.key"), key.serialize_pem());
}

#[tokio::test]
async fn mutual_tls_works_and_a_stranger_is_not_trusted() {
    let workspace = Workspace::new();
    ["server", "client"].iter().for_each(|name| issue_certificate(&workspace, name));
    let [cert, key, ca] = ["server.pem", "server.key", "client-ca.pem"].map(|name| workspace.path(name));
    let nats =
        Nats::start(&format!("tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}")).await;
    let url = format!("tls://127.0.0.1:{}", nats.port);
    let trusting = |ca| ["--nats", &url, "--nats-ca", ca, "--nats-cert", "client.pem", "--nats-key", "client.key"];

    logs_in(&workspace, &trusting("server-ca.pem"), "PRIVATE KEY").await;
    assert_mentions(&refusal(&workspace, &trusting("client-ca.pem")).await, "certificate");
}

const TLS_AGENT: &str = r#"
import http.server, ssl, sys
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.BaseHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("agent.pem", "agent.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"#;

#[tokio::test]
async fn an_https_endpoint_is_called_only_if_its_certificate_is_trusted() {
    let (mesh, port) = (Mesh::start().await, free_port().to_string());
    issue_certificate(&mesh, "agent");
    let _agent = Process::spawn(
        std::process::Command::new("python3").args(["-c", TLS_AGENT, &port]).current_dir(mesh.path(".")),
    );
    let mut command = mesh.command(&["up", "--nats", &mesh.nats.url()]);
    command.env("SSL_CERT_FILE", "agent-ca.pem");
    let (trusting, wary) = (Sidecar::start(command).await, mesh.sidecar().await);
    let manifest = |id| json!({"name": id, "endpoint": format!("https://127.0.0.1:{port}")}).to_string();
    trusting.post("/v1/register", manifest("trusted")).await.ok();
    wary.post("/v1/register", manifest("doubted")).await.ok();

    // This server knows no POST, and says so itself.
    wary.post("/v1/call?target=trusted", "").await.is(501);
    wary.post("/v1/call?target=doubted&timeout=1", "").await.error_mentioning(503, "agent_unreachable", "certificate");
}
