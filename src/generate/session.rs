//! Runs consecutive generation jobs without setting up the device for each.

use super::generator::Generator;
use super::options::GenerateOptions;
use crate::backend::DeviceOptions;
use crate::error::Result;
use crate::model::Model;

/// Reuses the previous job's device and weights if the next job has the same length and count, and
/// a prompt of a similar length. The samples are identical to those of [`Model::generate`].
pub struct Session<'a> {
    model: &'a Model,
    device: DeviceOptions,
    generator: Option<Generator>,
}

impl Model {
    /// Creates a session, which opens `device` for its first job.
    ///
    /// ```
    /// use charrnn::{GenerateOptions, Model};
    ///
    /// let model = Model::builtin()?;
    /// let mut session = model.session(&Default::default());
    /// for prompt in ["ROMEO:", "JULIET:"] {
    ///     let options = GenerateOptions {
    ///         prompt: prompt.into(),
    ///         length: 20,
    ///         ..Default::default()
    ///     };
    ///     let first_chunk = session.generate(&options)?.next().unwrap()?;
    ///     assert!(first_chunk.text.starts_with(prompt));
    /// }
    /// # Ok::<(), charrnn::Error>(())
    /// ```
    pub fn session(&self, device: &DeviceOptions) -> Session<'_> {
        Session {
            model: self,
            device: device.clone(),
            generator: None,
        }
    }
}

impl Session<'_> {
    /// Ends the previous job and starts a new one. `options.device` is ignored.
    pub fn generate(&mut self, options: &GenerateOptions) -> Result<&mut Generator> {
        let options = GenerateOptions {
            device: self.device.clone(),
            ..options.clone()
        };
        let generator = Generator::new(self.model, &options, 0.0, &mut self.generator)?;
        Ok(self.generator.insert(generator))
    }
}
