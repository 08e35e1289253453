//! The gate's self-signed certificate and the secret path of its webhook, as its Secret holds them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::{RootCertStore, ServerConfig};

use crate::k8s::gate::Trust;
use crate::model::time::Time;

const LIFETIME: Duration = Duration::from_hours(365 * 24);
const RENEWED_WITH_LEFT: Duration = Duration::from_hours(120 * 24);
/// For an API server whose clock is behind.
const BACKDATED: Duration = Duration::from_hours(24);
/// How long the certificate before it is still trusted, while the replicas change over.
const OVERLAP: Duration = Duration::from_mins(10);

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const PREVIOUS: &str = "previous.crt";
const PATH: &str = "path";

#[derive(Clone, Default, PartialEq)]
pub struct Credentials(pub BTreeMap<String, String>);

impl Credentials {
    /// New ones for `host`. They keep the path of `earlier`, so that no review is turned away meanwhile.
    pub fn renew(earlier: &Self, host: &str, now: Time) -> Result<Self> {
        let date = |time: Time| rcgen::date_time_ymd(1970, 1, 1) + time.since(Time::default());
        let mut params = CertificateParams::new([host.to_owned()])?;
        (params.not_before, params.not_after) = (date(now - BACKDATED), date(now + LIFETIME));
        params.distinguished_name.push(DnType::CommonName, format!("lastcall-gate {now}"));
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        let key = KeyPair::generate()?;
        let previous = if earlier.is_valid_at(host, now) { earlier.entry(CERTIFICATE) } else { "" };
        let entries = [
            (CERTIFICATE, params.self_signed(&key)?.pem()),
            (KEY, key.serialize_pem()),
            (PREVIOUS, previous.to_owned()),
            (PATH, if earlier.has_path() { earlier.path().to_owned() } else { random_path()? }),
        ];
        Ok(Self(entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()))
    }

    pub fn need_renewal(&self, host: &str, now: Time) -> bool {
        !self.has_path() || self.server_config().is_err() || !self.is_valid_at(host, now + RENEWED_WITH_LEFT)
    }

    pub fn trust(&self, host: &str, now: Time) -> Trust {
        let is_new = !self.is_valid_at(host, now - BACKDATED - OVERLAP);
        let previous = if is_new { self.entry(PREVIOUS) } else { "" };
        Trust { ca_bundle: [self.entry(CERTIFICATE), previous].concat(), path: self.path().to_owned() }
    }

    pub fn path(&self) -> &str {
        self.entry(PATH)
    }

    pub fn server_config(&self) -> Result<ServerConfig> {
        let key = PrivateKeyDer::from_pem_slice(self.entry(KEY).as_bytes())?;
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        let mut config = builder.with_single_cert(vec![self.certificate()?], key)?;
        // The API server resumes no session.
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    fn entry(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn has_path(&self) -> bool {
        self.path().strip_prefix('/').is_some_and(|token| token.len() == 32 && hex::decode(token).is_ok())
    }

    fn certificate(&self) -> Result<CertificateDer<'static>> {
        Ok(CertificateDer::from_pem_slice(self.entry(CERTIFICATE).as_bytes())?)
    }

    /// Whether a client that trusts the certificate would accept it for `host` at that time.
    fn is_valid_at(&self, host: &str, time: Time) -> bool {
        let verify = || {
            let (certificate, mut roots) = (self.certificate()?, RootCertStore::empty());
            roots.add(certificate.clone())?;
            let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), default_provider().into());
            let time = UnixTime::since_unix_epoch(time.since(Time::default()));
            anyhow::Ok(verifier.build()?.verify_server_cert(&certificate, &[], &host.try_into()?, &[], time)?)
        };
        verify().is_ok()
    }
}

fn random_path() -> Result<String> {
    let mut token = [0; 16];
    default_provider().secure_random.fill(&mut token).map_err(|_| anyhow!("cannot get random bytes"))?;
    Ok(format!("/{}", hex::encode(token)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "lastcall-gate.lastcall.svc";

    fn day(count: u64) -> Time {
        Time::default() + Duration::from_hours((20_000 + count) * 24)
    }

    #[test]
    fn a_certificate_is_renewed_long_before_it_ends_and_both_are_trusted_for_a_while() {
        let first = Credentials::renew(&Credentials::default(), HOST, day(0)).unwrap();
        assert_eq!([0, 244, 246].map(|count| first.need_renewal(HOST, day(count))), [false, false, true]);
        let second = Credentials::renew(&first, HOST, day(246)).unwrap();
        let is_trusted = |now: Time| second.trust(HOST, now).ca_bundle.contains(first.entry(CERTIFICATE));
        assert_eq!([is_trusted(day(246)), is_trusted(day(247))], [true, false]);
        assert!(second.path() == first.path() && !second.need_renewal(HOST, day(246)));
    }

    #[test]
    fn credentials_that_cannot_work_are_renewed() {
        let [sound, other] = [(); 2].map(|()| Credentials::renew(&Credentials::default(), HOST, day(0)).unwrap());
        assert!(sound.path() != other.path() && sound.need_renewal("lastcall-gate.elsewhere.svc", day(0)));
        for (name, value) in [(KEY, other.entry(KEY)), (CERTIFICATE, "junk"), (PATH, "/")] {
            let mut broken = sound.clone();
            broken.0.insert(name.to_owned(), value.to_owned());
            assert!(broken.need_renewal(HOST, day(0)), "{name}");
        }
    }
}
