"""Synthesized speech, as Silero VAD takes it."""

import io
import subprocess
import wave

import numpy as np

RATE, FRAME, CONTEXT, FRAMES = 16000, 512, 64, 200


def spoken(sentence):
    recording = subprocess.run(["espeak-ng", "--stdout", sentence], check=True, capture_output=True)
    with wave.open(io.BytesIO(recording.stdout)) as sound:
        samples = np.frombuffer(sound.readframes(len(recording.stdout)), np.int16) / 32768
        step = sound.getframerate() / RATE
    return np.interp(np.arange(0, len(samples), step), np.arange(len(samples)), samples)


def make_frames():
    """A loud and a quiet sentence in faint noise."""
    audio = np.random.default_rng(0).normal(0, 5e-4, CONTEXT + FRAMES * FRAME)
    sentences = [(0.6, 1.0, "The ferry leaves at seven."), (3.8, 0.05, "Bring a warm coat.")]
    for second, volume, sentence in sentences:
        voice, start = spoken(sentence), int(second * RATE)
        audio[start : start + len(voice)] += volume * voice
    return [audio[None, i * FRAME :][:, : CONTEXT + FRAME].astype("f") for i in range(FRAMES)]
