//! Tokens and TLS files.

use std::fmt;

use aws_lc_rs::hmac;
use paceline_model::{keys, text};
use paceline_plan::address::HostPort;
use paceline_plan::options::{
    TLS_CA, TLS_CERT, TLS_CLIENT_CA, TLS_KEY, TLS_SERVER_NAME, TOKEN_FILE, TOKEN_VARIABLE,
};
use paceline_plan::parse;
use paceline_plan::settings::{Reader, Setting, is_padding};
use paceline_proto::{JOB_HEADER, TOKEN_HEADER};
use tonic::Request;
use tonic::metadata::MetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

const MAX_TOKEN_BYTES: usize = 4096;

/// One key, or [several](keys) while that is being changed.
#[derive(Clone)]
pub struct Token(String);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

impl Token {
    pub fn read(reader: &mut Reader) -> Option<Self> {
        Self::read_from(reader, TOKEN_FILE, TOKEN_VARIABLE)
    }

    pub fn read_from(reader: &mut Reader, file: Setting, variable: &str) -> Option<Self> {
        if reader.has(file) {
            return reader.get(file, Self::from_file);
        }
        // Not through the reader, which would quote a bad value.
        let token = Self::new(reader.env().raw(variable)?.to_string_lossy().as_ref());
        token.map_err(|why| reader.mistake(format!("{variable}: {why}"))).ok()
    }

    pub fn from_file(path: &str) -> Result<Self, String> {
        Self::new(&read_file(path)?)
    }

    pub fn random() -> Result<Self, String> {
        let mut bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut bytes).map_err(|_| "the system gives no random numbers")?;
        Ok(Self(bytes.map(|byte| format!("{byte:02x}")).concat()))
    }

    fn new(secret: &str) -> Result<Self, String> {
        match secret.trim_matches(is_padding) {
            // An unset Secret key must not open the door.
            "" => Err("the token is empty".into()),
            secret if keys::of(secret).any(str::is_empty) => Err("a key in the token is empty".into()),
            secret if secret.matches(keys::SEPARATOR).count() >= keys::MOST => {
                Err(format!("the token has more than {} keys", keys::MOST))
            }
            secret if secret.len() > MAX_TOKEN_BYTES => {
                Err(format!("the token is over {MAX_TOKEN_BYTES} bytes"))
            }
            secret => Ok(Self(secret.into())),
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The token that opens one job, and says nothing of this one.
    pub fn for_job(&self, job: &str) -> Self {
        self.derived("job token", job)
    }

    /// The key that opens each job named `NAMESPACE/...`, as do the job tokens that come from it.
    pub fn for_namespace(&self, namespace: &str) -> Self {
        self.derived("namespace key", namespace)
    }

    fn derived(&self, purpose: &str, name: &str) -> Self {
        let derive = |key| {
            let tag = hmac::sign(&hmac_key(key), format!("paceline {purpose}\0{name}").as_bytes());
            String::from_iter(tag.as_ref().iter().map(|byte| format!("{byte:02x}")))
        };
        Self(Vec::from_iter(keys::of(&self.0).map(derive)).join(keys::SEPARATOR))
    }

    /// Whether the two have a key in common. Compares digests in constant time, which hides the length too.
    pub fn matches(&self, presented: &[u8]) -> bool {
        let Ok(presented) = str::from_utf8(presented) else { return false };
        keys::of(&self.0).any(|own| {
            let key = hmac_key(own);
            let digest = hmac::sign(&key, own.as_bytes());
            keys::of(presented).any(|it| hmac::verify(&key, it.as_bytes(), digest.as_ref()).is_ok())
        })
    }

    pub fn opens(&self, job: &str, presented: &[u8]) -> bool {
        let is_from = |key: &Self| key.matches(presented) | key.for_job(job).matches(presented);
        let namespace = job.split_once('/').map(|(namespace, _)| self.for_namespace(namespace));
        is_from(self) | namespace.as_ref().is_some_and(is_from)
    }
}

fn hmac_key(key: &str) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes())
}

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub token: Option<Token>,
    identity: Option<Identity>,
    client_ca: Option<Certificate>,
    ca: Option<Certificate>,
    server_name: Option<String>,
}

impl Credentials {
    pub fn read(reader: &mut Reader) -> Self {
        let (cert, key) = (reader.get(TLS_CERT, pem("CERTIFICATE")), reader.get(TLS_KEY, pem("PRIVATE KEY")));
        if reader.has(TLS_CERT) != reader.has(TLS_KEY) {
            reader.mistake("--tls-cert and --tls-key go together");
        }
        if reader.has(TLS_CLIENT_CA) && !reader.has(TLS_CERT) {
            reader.mistake("--tls-client-ca needs --tls-cert and --tls-key");
        }
        Self {
            token: Token::read(reader),
            identity: cert.zip(key).map(|(cert, key)| Identity::from_pem(cert, key)),
            client_ca: reader.get(TLS_CLIENT_CA, pem("CERTIFICATE")).map(Certificate::from_pem),
            ca: reader.get(TLS_CA, pem("CERTIFICATE")).map(Certificate::from_pem),
            server_name: reader.get(TLS_SERVER_NAME, parse::text),
        }
    }

    /// Whether anyone who can reach the port may join.
    pub fn is_open(&self) -> bool {
        self.token.is_none() && self.client_ca.is_none()
    }

    pub fn server(&self) -> Result<Server, String> {
        let Some(identity) = self.identity.clone() else { return Ok(Server::builder()) };
        let tls = ServerTlsConfig::new().identity(identity);
        let tls = self.client_ca.iter().cloned().fold(tls, ServerTlsConfig::client_ca_root);
        let server = Server::builder().tls_config(tls);
        server.map_err(|error| format!("cannot serve TLS with these files: {}", text::explain(&error)))
    }

    pub fn endpoint(&self, target: &HostPort) -> Result<Endpoint, String> {
        let tls = self.client_tls(&target.host);
        let uri = format!("{}://{target}", if tls.is_some() { "https" } else { "http" });
        let endpoint = Endpoint::from_shared(uri)
            .and_then(|endpoint| tls.into_iter().try_fold(endpoint, Endpoint::tls_config));
        endpoint.map_err(|error| format!("the TLS settings are unusable: {}", text::explain(&error)))
    }

    /// A call about `job`, with our token.
    pub fn request<T>(&self, job: &str, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Ok(job) = job.parse() {
            request.metadata_mut().insert(JOB_HEADER, job);
        }
        if let Some(token) = &self.token {
            let mut value = MetadataValue::from_bytes(token.expose().as_bytes());
            value.set_sensitive(true);
            request.metadata_mut().insert_bin(TOKEN_HEADER, value);
        }
        request
    }

    pub fn client_tls(&self, host: &str) -> Option<ClientTlsConfig> {
        let tls = ClientTlsConfig::new().ca_certificate(self.ca.clone()?);
        let tls = tls.domain_name(self.server_name.as_deref().unwrap_or(host));
        Some(self.identity.iter().cloned().fold(tls, ClientTlsConfig::identity))
    }
}

fn read_file(path: &str) -> Result<String, String> {
    std::fs::read_to_string(path).map_err(|error| format!("cannot read it: {error}"))
}

fn pem(kind: &'static str) -> impl Fn(&str) -> Result<String, String> {
    move |path| match read_file(path)? {
        text if text.contains(&format!("{kind}-----")) => Ok(text.trim_start_matches(is_padding).into()),
        _ => Err(format!("it holds no PEM {}", kind.to_lowercase())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_token_opens_only_its_job() {
        let key = Token::new("\u{feff}secret\r\n").unwrap();
        let token = key.for_job("a");
        assert!(key.opens("a", token.expose().as_bytes()) && key.opens("b", b"secret"));
        assert!(!key.opens("b", token.expose().as_bytes()) && !key.opens("a", b""));
        assert!(!key.opens("b", token.for_job("b").expose().as_bytes()));
    }

    #[test]
    fn a_namespaces_key_opens_only_its_own_jobs() {
        let master = Token::new("secret").unwrap();
        let (key, jobs) = (master.for_namespace("a"), ["a/x", "a/y", "b/x", "ab/x", "b/a/x", "a"]);
        let opened = |token: &Token| jobs.map(|job| master.opens(job, token.expose().as_bytes()));
        assert_eq!(opened(&key), [true, true, false, false, false, false]);
        assert_eq!(opened(&key.for_job("a/x")), [true, false, false, false, false, false]);
        assert_eq!(opened(&key.for_job("b/x")), [false; 6]);
        assert_eq!(key.expose(), "a8967d1f282543860b8490d6ac9e5ed2419d5073e0b52c8f391c3c222d6442c7");
    }

    #[test]
    fn what_is_derived_during_a_change_of_key_works_before_it_and_after_it() {
        let masters = ["old", "new,previous=old", "new"].map(|it| Token::new(it).unwrap());
        let opened = |by: &Token| {
            let token = by.for_namespace("a").for_job("a/x");
            assert!(!masters[1].opens("a/y", token.expose().as_bytes()));
            masters.each_ref().map(|master| master.opens("a/x", token.expose().as_bytes()))
        };
        assert_eq!(masters.each_ref().map(opened), [[true, true, false], [true; 3], [false, true, true]]);
        assert!(!masters[1].matches(b",previous=") && !masters[1].matches(b"\xff"));
        for bad in ["a,previous=", " ,previous=a", &["a"; 5].join(keys::SEPARATOR)] {
            assert!(Token::new(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn job_tokens_stay_the_same_from_release_to_release() {
        assert_eq!(
            Token::new("secret").unwrap().for_job("a").expose(),
            "0f2d18ce2c62d2ddfb0e897452206bbb9a5a0860d6b8dd6946f59915bdc510de"
        );
    }
}
