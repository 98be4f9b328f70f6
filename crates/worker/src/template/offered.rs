//! The edition of the image that this worker last offered its region, kept in the worker's folder.
//!
//! A worker offers an edition only when its image changes to it. So two workers whose images differ
//! do not take turns at replacing `base`: the later change stands.

use crate::host::folder::write_atomically;

const FILE: &str = "edition";

pub struct OfferedEdition(String);

impl OfferedEdition {
    pub fn read() -> Self {
        Self(std::fs::read_to_string(FILE).unwrap_or_default())
    }

    /// `regions` is the edition of the region's `base`, or `None` if that was made before editions
    /// were recorded. `own` is the edition of this host's image.
    pub fn should_replace(&self, regions: Option<&str>, own: &str) -> bool {
        regions.is_none_or(|regions| regions != own && self.0 != own)
    }

    pub fn note(&mut self, edition: &str) {
        if self.0 != edition {
            edition.clone_into(&mut self.0);
            if let Err(error) = write_atomically(FILE.as_ref(), edition.as_bytes()) {
                tracing::warn!(%error, "cannot note which edition of `base` it has offered");
            }
        }
    }
}

#[test]
fn an_edition_is_offered_once_and_only_if_the_region_has_another() {
    let offered = OfferedEdition("last".into());
    assert!(offered.should_replace(Some("last"), "new") && offered.should_replace(None, "last"));
    assert!(
        !offered.should_replace(Some("new"), "new") && !offered.should_replace(Some("new"), "last")
    );
}
