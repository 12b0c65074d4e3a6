//! A client for one bucket, and who it is there.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider};
use paceline_plan::buckets::Settings;
use paceline_plan::location::{Location, Scheme};
use paceline_plan::parse;
use paceline_plan::settings::Env;

use super::error::Trouble;
use super::multipart::{Address, Multipart};
use super::transport::Transport;
use crate::client::Client;
use crate::google::Google;

const IDENTITY_WITHIN: Duration = Duration::from_secs(2);
const PROFILE_VARIABLES: [&str; 3] = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Clone)]
pub(crate) struct Store {
    objects: Arc<dyn ObjectStore>,
    /// A folder has none.
    pub(super) multipart: Option<Arc<Multipart>>,
}

impl Deref for Store {
    type Target = dyn ObjectStore;

    fn deref(&self) -> &Self::Target {
        &*self.objects
    }
}

pub(crate) fn open(settings: &Settings, location: &Location, access: Access) -> Result<Store, Trouble> {
    let env = &settings.env;
    let transport = |authorities, google| {
        let client = Client::new(authorities, settings.google.proxy.as_ref());
        client.map(|client| Transport::new(client, google)).map_err(Trouble::Lasting)
    };
    // The callers try again, since they know how far they got and how long they have.
    let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    let bucket = location.bucket.clone();
    Ok(match location.scheme {
        Scheme::File => Store { objects: Arc::new(LocalFileSystem::new()), multipart: None },
        Scheme::Gcs => {
            // The transport adds the token. This keeps object_store from searching for another.
            let nobody = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
            let transport = transport(env.get("SSL_CERT_FILE"), Some(&settings.google))?;
            let builder = GoogleCloudStorageBuilder::new()
                .with_bucket_name(&location.bucket)
                .with_base_url(&settings.gcs_url)
                .with_credentials(Arc::new(nobody))
                .with_http_connector(transport.clone());
            let gcs = Arc::new(builder.with_retry(once).build()?);
            let address = Address::Plain(settings.gcs_url.clone());
            let multipart = Multipart { parts: gcs.clone(), transport, bucket, address };
            Store { objects: gcs, multipart: Some(multipart.into()) }
        }
        Scheme::S3 => {
            let transport = transport(env.get("AWS_CA_BUNDLE").or(env.get("SSL_CERT_FILE")), None)?;
            let builder = s3(env, access)?.with_bucket_name(&location.bucket);
            // Without a signature there are no credentials to look for, and only object_store knows a part's checksum.
            let is_plain = !is_on(env, "AWS_SKIP_SIGNATURE")
                && builder.get_config_value(&AmazonS3ConfigKey::Checksum).is_none();
            let s3 = Arc::new(builder.with_http_connector(transport.clone()).with_retry(once).build()?);
            let address = if is_plain { Address::Signed(s3.clone()) } else { Address::None };
            let multipart = Multipart { parts: s3.clone(), transport, bucket, address };
            Store { objects: s3, multipart: Some(multipart.into()) }
        }
    })
}

pub(crate) fn key(url: &Location) -> object_store::Result<Key> {
    Ok(Key::parse(&url.key)?)
}

fn s3(env: &Env, access: Access) -> Result<AmazonS3Builder, Trouble> {
    let asks_for_checksums = (access == Access::Read)
        .then(|| (HeaderName::from_static("x-amz-checksum-mode"), HeaderValue::from_static("ENABLED")));
    let options = ClientOptions::new().with_default_headers(HeaderMap::from_iter(asks_for_checksums));
    let mut builder = AmazonS3Builder::new().with_client_options(options);
    for name in env.iter().filter_map(|(name, _)| name.to_str()) {
        let key = match name {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT" => Ok(AmazonS3ConfigKey::MetadataEndpoint),
            _ => name.to_ascii_lowercase().parse(),
        };
        let Some((key, value)) = key.ok().zip(env.get(name)) else { continue };
        if matches!(key, AmazonS3ConfigKey::Endpoint | AmazonS3ConfigKey::S3Endpoint) {
            parse::url(value).map_err(|why| Trouble::Lasting(format!("{name} is {value:?}: {why}")))?;
        }
        builder = builder.with_config(key, value);
    }
    let profile = PROFILE_VARIABLES.iter().find(|name| env.get(name).is_some());
    if let Some(name) = profile.filter(|_| aws_identity(env).is_none()) {
        return Err(Trouble::Lasting(format!(
            "{name} is set, but AWS profiles are not read; set the variables that `aws configure export-credentials \
             --format env` prints, or unset {name} to use the node's role"
        )));
    }
    if aws_identity(env).is_none() && is_on(env, "AWS_EC2_METADATA_DISABLED") {
        let advice =
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE for a public bucket";
        return Err(Trouble::Lasting(format!("there are no credentials for S3: {advice}")));
    }
    Ok(builder)
}

fn is_on(env: &Env, name: &str) -> bool {
    env.get(name).is_some_and(|value| parse::switch(value) == Ok(true))
}

/// In the order in which object_store looks. With none, it asks the node's metadata server.
fn aws_identity(env: &Env) -> Option<String> {
    let container = ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
    let identities = [
        is_on(env, "AWS_SKIP_SIGNATURE").then(|| "anonymous readers".into()),
        env.get("AWS_ACCESS_KEY_ID").map(|key| format!("the access key {key}")),
        env.get("AWS_WEB_IDENTITY_TOKEN_FILE").and(env.get("AWS_ROLE_ARN")).map(String::from),
        container.iter().find_map(|name| env.get(name)).map(|_| "this pod's role".into()),
    ];
    identities.into_iter().flatten().next()
}

/// A refusal is lasting, and says what to try.
pub(crate) async fn explained(
    trouble: Trouble,
    settings: &Settings,
    url: &Location,
    access: Access,
) -> Trouble {
    let Trouble::Forbidden(why) = trouble else { return trouble };
    Trouble::Lasting(format!("{why}; {}", missing_role(settings, url, access).await))
}

/// What to try after a 401 or a 403.
pub(super) async fn missing_role(settings: &Settings, location: &Location, access: Access) -> String {
    let role = match (location.scheme, access) {
        (Scheme::Gcs, Access::Read) => "roles/storage.objectViewer",
        // To replace an object, objectCreator is not enough.
        (Scheme::Gcs, Access::Write) => "roles/storage.objectUser",
        (_, Access::Read) => "s3:GetObject and s3:ListBucket",
        (_, Access::Write) => "s3:PutObject",
    };
    let identity = if location.scheme == Scheme::Gcs {
        let asked = async { Google::new(&settings.google).ok()?.identity().await };
        let identity = tokio::time::timeout(IDENTITY_WITHIN, asked).await.ok().flatten();
        identity.unwrap_or("this pod's service account".into())
    } else {
        aws_identity(&settings.env).unwrap_or("this node's role".into())
    };
    format!("give {identity} {role} on the bucket {}", location.bucket)
}
