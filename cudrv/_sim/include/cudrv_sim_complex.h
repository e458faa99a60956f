// cuda::std::complex. The host's <complex> is slow to compile, and its type is less strictly aligned.
#pragma once

namespace cuda::std {

template <class T>
class alignas(2 * sizeof(T)) complex {
    T re, im;

  public:
    using value_type = T;
    constexpr complex(T re = 0, T im = 0) : re(re), im(im) {}
    template <class U> constexpr complex(const complex<U>& z) : re(z.real()), im(z.imag()) {}
    constexpr T real() const { return re; }
    constexpr T imag() const { return im; }
    constexpr void real(T value) { re = value; }
    constexpr void imag(T value) { im = value; }

    friend constexpr complex operator+(complex z) { return z; }
    friend constexpr complex operator-(complex z) { return {-z.re, -z.im}; }
    friend constexpr complex operator+(complex a, complex b) { return {a.re + b.re, a.im + b.im}; }
    friend constexpr complex operator-(complex a, complex b) { return {a.re - b.re, a.im - b.im}; }
    friend constexpr complex operator*(complex z, T scale) { return {z.re * scale, z.im * scale}; }
    friend constexpr complex operator*(T scale, complex z) { return z * scale; }
    friend constexpr complex operator/(complex z, T scale) { return {z.re / scale, z.im / scale}; }
    friend constexpr complex operator*(complex a, complex b) {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }
    friend complex operator/(complex a, complex b) {
        const T size = ::hypot(b.re, b.im);
        return a / size * (complex(b.re, -b.im) / size);
    }
    friend constexpr bool operator==(complex a, complex b) { return a.re == b.re && a.im == b.im; }
    friend constexpr bool operator!=(complex a, complex b) { return !(a == b); }
    template <class U> constexpr complex& operator+=(U other) { return *this = *this + other; }
    template <class U> constexpr complex& operator-=(U other) { return *this = *this - other; }
    template <class U> constexpr complex& operator*=(U other) { return *this = *this * other; }
    template <class U> constexpr complex& operator/=(U other) { return *this = *this / other; }
};

using ::abs, ::cos, ::exp, ::log, ::pow, ::sin, ::sqrt;

template <class T> constexpr T real(const complex<T>& z) { return z.real(); }
template <class T> constexpr T imag(const complex<T>& z) { return z.imag(); }
template <class T> constexpr T norm(const complex<T>& z) { return z.real() * z.real() + z.imag() * z.imag(); }
template <class T> constexpr complex<T> conj(const complex<T>& z) { return {z.real(), -z.imag()}; }
template <class T> T abs(const complex<T>& z) { return ::hypot(z.real(), z.imag()); }
template <class T> T arg(const complex<T>& z) { return ::atan2(z.imag(), z.real()); }
template <class T> complex<T> polar(T size, T angle = 0) { return {size * ::cos(angle), size * ::sin(angle)}; }
template <class T> complex<T> exp(const complex<T>& z) { return polar(::exp(z.real()), z.imag()); }
template <class T> complex<T> log(const complex<T>& z) { return {::log(abs(z)), arg(z)}; }
template <class T> complex<T> sqrt(const complex<T>& z) { return polar(::sqrt(abs(z)), arg(z) / 2); }
template <class T, class U> complex<T> pow(const complex<T>& z, U power) { return exp(log(z) * power); }
template <class T> complex<T> sin(const complex<T>& z) {
    return {::sin(z.real()) * ::cosh(z.imag()), ::cos(z.real()) * ::sinh(z.imag())};
}
template <class T> complex<T> cos(const complex<T>& z) {
    return {::cos(z.real()) * ::cosh(z.imag()), -::sin(z.real()) * ::sinh(z.imag())};
}

}  // namespace cuda::std
