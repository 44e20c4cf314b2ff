//! The interface `chunks`.

use bucketline_core::{Chunk, Encoding};
use wasmtime::component::Resource;
use wasmtime::{Result, ensure, format_err};

use super::state::{Call, ChunkFacts, Span};
use crate::bindings::bucketline::policy::chunks;

impl ChunkFacts {
    /// Those that are the same on every rank.
    pub fn combining(chunk: Chunk<'_>) -> Self {
        let spans = chunk.spans.iter().map(|span| Span {
            parameter: span.parameter.into(),
            offset: span.offset,
            len: span.len,
        });
        Self {
            step: chunk.step,
            len: chunk.len,
            max_encoded_bytes: chunk.max_encoded_bytes(),
            spans: spans.collect(),
            ..Self::default()
        }
    }

    /// Those, and this rank's own.
    pub fn encoding(chunk: Chunk<'_>, encoding: &Encoding<'_>) -> Self {
        let Encoding { rank, loss_scale, .. } = *encoding;
        Self { rank, loss_scale, state_len: encoding.state.len(), ..Self::combining(chunk) }
    }
}

impl Call {
    fn span(&mut self, span: u32) -> Result<&Span> {
        self.host_calls.count(0)?;
        let spans = &self.chunk.spans;
        let missing = || format_err!("it asked about span {span}, but there are only {}", spans.len());
        spans.get(span as usize).ok_or_else(missing)
    }
}

impl chunks::Host for Call {}

impl chunks::HostChunk for Call {
    fn step(&mut self, _: Resource<chunks::Chunk>) -> Result<u64> {
        self.host_calls.count(0)?;
        Ok(self.chunk.step)
    }

    fn value_count(&mut self, _: Resource<chunks::Chunk>) -> Result<u32> {
        self.number(self.chunk.len)
    }

    fn max_encoded_bytes(&mut self, _: Resource<chunks::Chunk>) -> Result<u32> {
        self.number(self.chunk.max_encoded_bytes)
    }

    fn span_count(&mut self, _: Resource<chunks::Chunk>) -> Result<u32> {
        self.number(self.chunk.spans.len())
    }

    fn span_parameter(&mut self, _: Resource<chunks::Chunk>, span: u32) -> Result<String> {
        Ok(self.span(span)?.parameter.clone())
    }

    fn span_offset(&mut self, _: Resource<chunks::Chunk>, span: u32) -> Result<u64> {
        Ok(self.span(span)?.offset as u64)
    }

    fn span_length(&mut self, _: Resource<chunks::Chunk>, span: u32) -> Result<u32> {
        Ok(self.span(span)?.len.try_into()?)
    }

    fn drop(&mut self, _: Resource<chunks::Chunk>) -> Result<()> {
        Ok(())
    }
}

impl chunks::HostEncoding for Call {
    fn rank(&mut self, _: Resource<chunks::Encoding>) -> Result<u32> {
        self.number(self.chunk.rank)
    }

    fn loss_scale(&mut self, _: Resource<chunks::Encoding>) -> Result<Option<f32>> {
        self.host_calls.count(0)?;
        Ok(self.chunk.loss_scale)
    }

    fn set_state(&mut self, _: Resource<chunks::Encoding>, state: Vec<f32>) -> Result<()> {
        self.host_calls.count(size_of_val(&state[..]))?;
        let (found, wanted) = (state.len(), self.chunk.state_len);
        ensure!(found == wanted, "it gave a state of {found} numbers for {wanted} values; give one for each");
        self.chunk.new_state = Some(state);
        Ok(())
    }

    fn drop(&mut self, _: Resource<chunks::Encoding>) -> Result<()> {
        Ok(())
    }
}
