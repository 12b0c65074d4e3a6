//! `--proxy`, with a proxy that ends TLS itself and leads every tunnel to the mock of Cloud Storage.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;

use crate::harness::gcs::Gcs;
use crate::harness::*;

struct Proxy {
    address: String,
    /// The head of each request.
    requests: Arc<Mutex<Vec<String>>>,
    authority: String,
}

impl Proxy {
    fn start(gcs: &Gcs) -> Self {
        let socket = paceline_support::listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let proxy = Self {
            address: socket.local_addr().unwrap().to_string(),
            requests: Arc::default(),
            authority: identity.cert.pem(),
        };
        let tls = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], identity.signing_key.into());
        let (tls, requests) = (TlsAcceptor::from(Arc::new(tls.unwrap())), proxy.requests.clone());
        let store = gcs.url.replace("http://", "");
        let serve = async move {
            let socket = TcpListener::from_std(socket).unwrap();
            while let Ok((client, _)) = socket.accept().await {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while client.read_line(&mut head).await.unwrap() > "\r\n".len() {}
                requests.lock().unwrap().push(head);
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                let (mut client, mut store) =
                    (tls.accept(client).await.unwrap(), TcpStream::connect(&store).await.unwrap());
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut store).await });
            }
        };
        std::thread::spawn(|| block_on(serve));
        proxy
    }

    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// Nothing listens at the store's address, so only the proxy leads there.
fn job() -> (Job, Proxy) {
    let gcs = Gcs::start();
    gcs.storage().put("data/file", "content");
    let (job, proxy) = (Job::new(1), Proxy::start(&gcs));
    job.write("authority.pem", &proxy.authority);
    let job = job.options(&gcs.options()).options("--gcs-url https://localhost:1 --stage gs://b/data=data");
    (job.env("SSL_CERT_FILE", "authority.pem"), proxy)
}

#[test]
fn a_bucket_is_reached_through_the_proxy_and_the_metadata_server_directly() {
    let (job, proxy) = job();
    let log = job.agent_with(0, &format!("--proxy http://me:s3cret@{}", proxy.address)).ends(0, &[]);
    assert!(job.read("data/file") == "content" && !log.contains("s3cret"), "{log}");
    for request in proxy.requests() {
        assert_has(&request, &["CONNECT localhost:1 ", "Basic bWU6czNjcmV0"]);
    }
}

#[test]
fn it_is_not_used_unasked_nor_for_the_hosts_that_are_excepted() {
    let (job, proxy) = job();
    let url = format!("http://{}", proxy.address);
    let fails = |options: &str, variables: &[(&str, &str)]| {
        let mut agent = job.bare_agent(0, None, &format!("--stage-timeout 1s {options}"));
        job.start(agent.envs(variables.iter().copied())).ends(124, &["cannot fetch"]);
        assert_eq!(proxy.requests(), [""; 0], "{options} {variables:?}");
    };
    fails("", &[("HTTPS_PROXY", &url), ("https_proxy", &url), ("ALL_PROXY", &url)]);
    fails(&format!("--proxy {url}"), &[("NO_PROXY", "other.invalid, localhost")]);
    fails(&format!("--proxy {url} --google-metadata-url https://localhost:1"), &[]);
}

#[test]
fn a_proxy_that_cannot_be_used_is_named_without_its_password() {
    let (job, _proxy) = job();
    for (url, code, words) in [
        ("socks5://me:s3cret@127.0.0.1:1", 2, "--proxy must be such as http://HOST:PORT"),
        ("http://me:s3cret@127.0.0.1:1", 124, "through the proxy http://127.0.0.1:1"),
    ] {
        let log = job.agent_with(0, &format!("--proxy {url} --stage-timeout 3s")).ends(code, &[words]);
        assert!(!log.contains("s3cret"), "{log}");
    }
}
