"""Streams a run's journals into tables and timelines, in bounded memory."""
